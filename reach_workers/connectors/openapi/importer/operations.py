"""The operations of a document, in one form for all versions of OpenAPI."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from reach_workers.connectors.openapi.importer import swagger
from reach_workers.connectors.openapi.importer.document import (
    Document,
    Json,
    Unusable,
    is_set,
    listed,
    mapping,
    prose,
    sentences,
    shortened,
)
from reach_workers.connectors.openapi.spec import is_json

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")

_METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")
_PLACES = ("path", "query", "querystring", "header", "cookie", "body", "formData")
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+[ -~]*", re.ASCII)
_DESCRIPTION_CHARS = 1000


@dataclass
class Described:
    """One operation. What is read late raises `Unusable`, so that a fault costs this operation alone."""

    document: Document
    method: str
    path: str
    raw: Json
    shared: Json  # its path item

    @property
    def label(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def name(self) -> str:
        written = str(self.raw.get("operationId") or "").strip()
        return written or "_".join(re.findall(r"\w+", f"{self.method.lower()} {self.path}"))

    @property
    def tags(self) -> list[str]:
        return [prose(each) for each in listed(self.raw.get("tags")) if prose(each)]

    @property
    def description(self) -> str:
        summary, more = (prose(self.raw.get(key)) for key in ("summary", "description"))
        if summary and more and not more.startswith(summary.rstrip(".")):
            more = sentences(summary, more)
        text = more or summary or prose(self.shared.get("summary")) or self.label
        return shortened(
            f"Deprecated. {text}" if is_set(self.raw.get("deprecated")) else text, _DESCRIPTION_CHARS
        )

    @property
    def own_server(self) -> str | None:
        return server_url(self.raw) or server_url(self.shared)

    def inputs(self) -> tuple[list[Json], Json]:
        """The parameters, and the request body."""
        declared = self._declared()
        body = self.document.follow(self.raw.get("requestBody"))
        body = body or swagger.request_body(declared, self._media_types("consumes"))
        in_path = {each["name"]: each for each in declared if each["in"] == "path"}
        # The path decides: documents both omit its parameters and declare some that it lacks.
        path = [
            in_path.get(name, {"schema": {"type": "string"}}) | {"name": name, "in": "path", "required": True}
            for name in dict.fromkeys(PLACEHOLDER.findall(self.path.partition("#")[0]))
        ]
        return path + [each for place in _PLACES[1:5] for each in declared if each["in"] == place], body

    def accept(self) -> str | None:
        """The JSON type on offer, since only JSON can be masked and trimmed by field."""
        offered = self._media_types("produces")
        for status, response in mapping(self.raw.get("responses")).items():
            if status.startswith("2"):
                with suppress(Unusable):
                    offered += mapping(self.document.follow(response).get("content"))
        found = [each for each in offered if is_json(each) and _MEDIA_TYPE.fullmatch(each)]
        return f"{found[0]}, */*;q=0.1" if found and len(set(offered)) > 1 else next(iter(found), None)

    def _declared(self) -> list[Json]:
        found = {}
        for written in listed(self.shared.get("parameters")) + listed(self.raw.get("parameters")):
            each = self.document.follow(written)
            name = "" if each.get("name") is None else str(each["name"])
            place = next((p for p in _PLACES if p.lower() == str(each.get("in")).lower()), None)
            if not place or not (name or place in ("body", "querystring")):
                raise Unusable(f"the parameter {name!r} needs a `name`, and an `in` such as query or path")
            key = name.lower() if place == "header" else name
            found[place, key] = swagger.parameter(each | {"name": name or place, "in": place})
        return list(found.values())

    def _media_types(self, key: str) -> list[str]:
        return [str(each) for each in listed(self.raw.get(key) or self.document.root.get(key))]


def version(root: Json) -> str:
    return str(root.get("openapi") or root.get("swagger") or "")


def operations(document: Document, faults: list[str]) -> Iterator[Described]:
    """A path that cannot be read is added to `faults`."""
    for path, written in mapping(document.root.get("paths")).items():
        if path.startswith("x-"):
            continue
        try:
            item = document.follow(written)
        except Unusable as reason:
            faults.append(f"{path} is not imported: {reason}")
            continue
        usual = {method: raw for method, raw in item.items() if method.lower() in _METHODS}
        for method, raw in (usual | mapping(item.get("additionalOperations"))).items():
            try:
                yield Described(document, method.upper(), path, document.follow(raw), item)
            except Unusable as reason:
                faults.append(f"{method.upper()} {path} is not imported: {reason}")


def server_url(holder: Json) -> str | None:
    """The first whole URL among its servers, or else the first one, with the variables at their defaults."""
    urls = [_filled(mapping(each)) for each in listed(holder.get("servers")) or swagger.servers(holder)]
    return next((url for url in urls if url.startswith(("http://", "https://"))), urls[0] if urls else None)


def api_keys(document: Document) -> set[tuple[str, str]]:
    """The place and lower-case name of every key that the document's security schemes declare."""
    root, found = document.root, set()
    schemes = root.get("securityDefinitions") or mapping(root.get("components")).get("securitySchemes")
    for written in mapping(schemes).values():
        with suppress(Unusable):
            if (scheme := document.follow(written)).get("type") == "apiKey":
                found.add((str(scheme.get("in")), str(scheme.get("name")).lower()))
    return found


def _filled(server: Json) -> str:
    def default(match: re.Match[str]) -> str:
        value: Any = mapping(mapping(server.get("variables")).get(match[1])).get("default")
        return match[0] if value is None else str(value)

    url = PLACEHOLDER.sub(default, str(server.get("url") or "").strip())
    return f"https:{url}" if url.startswith("//") else url
