"""The operations of an OpenAPI document: their parameters, bodies and URLs.

Swagger 2.0 is translated here, so that the rest of the importer sees only the forms of OpenAPI 3.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urljoin

from reach_workers.connectors.http.spec import Server
from reach_workers.connectors.openapi.document import (
    ApiDocument,
    Json,
    UnusableOperation,
    is_set,
    listed,
    mapping,
    prose,
    sentences,
    shortened,
)
from reach_workers.connectors.openapi.spec import FORM, is_json
from reach_workers.registry import servers

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")

_METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")
_PLACES = ("path", "query", "querystring", "header", "cookie", "body", "formData")
_PLACE_SPELLINGS = {place.lower(): place for place in _PLACES}
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+[ -~]*", re.ASCII)
_DESCRIPTION_CHARS = 1000


@dataclass
class ApiOperation:
    """One operation. A fault in it raises `UnusableOperation`, and costs no other operation."""

    document: ApiDocument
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
        body = body or swagger_body(declared, self._media_types("consumes"))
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
                with suppress(UnusableOperation):
                    offered += mapping(self.document.follow(response).get("content"))
        found = [each for each in offered if is_json(each) and _MEDIA_TYPE.fullmatch(each)]
        return f"{found[0]}, */*;q=0.1" if found and len(set(offered)) > 1 else next(iter(found), None)

    def _declared(self) -> list[Json]:
        found = {}
        for written in listed(self.shared.get("parameters")) + listed(self.raw.get("parameters")):
            each = self.document.follow(written)
            name = "" if each.get("name") is None else str(each["name"])
            place = _PLACE_SPELLINGS.get(str(each.get("in")).lower())
            if not place or not (name or place in ("body", "querystring")):
                raise UnusableOperation(
                    f"the parameter {name!r} needs a `name`, and an `in` such as query or path"
                )
            key = name.lower() if place == "header" else name
            found[place, key] = swagger_parameter(each | {"name": name or place, "in": place})
        return list(found.values())

    def _media_types(self, key: str) -> list[str]:
        return [str(each) for each in listed(self.raw.get(key) or self.document.root.get(key))]


def version(root: Json) -> str:
    return str(root.get("openapi") or root.get("swagger") or "")


def operations(document: ApiDocument, faults: list[str]) -> Iterator[ApiOperation]:
    """A path that cannot be read is added to `faults`."""
    for path, written in mapping(document.root.get("paths")).items():
        if path.startswith("x-"):
            continue
        try:
            item = document.follow(written)
        except UnusableOperation as reason:
            faults.append(f"{path} is not imported: {reason}")
            continue
        usual = {method: raw for method, raw in item.items() if method.lower() in _METHODS}
        for method, raw in (usual | mapping(item.get("additionalOperations"))).items():
            try:
                yield ApiOperation(document, method.upper(), path, document.follow(raw), item)
            except UnusableOperation as reason:
                faults.append(f"{method.upper()} {path} is not imported: {reason}")


def server_url(holder: Json) -> str | None:
    """The first whole URL among its servers, or else the first one, with the variables at their defaults."""
    urls = [_filled(mapping(each)) for each in listed(holder.get("servers")) or swagger_servers(holder)]
    return next((url for url in urls if url.startswith(("http://", "https://"))), urls[0] if urls else None)


def api_keys(document: ApiDocument) -> set[tuple[str, str]]:
    """The place and lower-case name of every key that the document's security schemes declare."""
    root, found = document.root, set()
    schemes = root.get("securityDefinitions") or mapping(root.get("components")).get("securitySchemes")
    for written in mapping(schemes).values():
        with suppress(UnusableOperation):
            if (scheme := document.follow(written)).get("type") == "apiKey":
                found.add((str(scheme.get("in")), str(scheme.get("name")).lower()))
    return found


def _filled(server: Json) -> str:
    def default(match: re.Match[str]) -> str:
        value: Any = mapping(mapping(server.get("variables")).get(match[1])).get("default")
        return match[0] if value is None else str(value)

    url = PLACEHOLDER.sub(default, str(server.get("url") or "").strip())
    return f"https:{url}" if url.startswith("//") else url


_MULTIPART = "multipart/form-data"
_SWAGGER_STYLES = {"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}


def swagger_servers(root: Json) -> list[Json]:
    if not root.get("host"):
        return []
    schemes = listed(root.get("schemes"))
    scheme = "http" if "http" in schemes and "https" not in schemes else "https"
    host = str(root["host"]).rpartition("://")[2].rstrip("/")
    return [{"url": f"{scheme}://{host}/{str(root.get('basePath') or '').lstrip('/')}"}]


def swagger_parameter(old: Json) -> Json:
    """Moves a type beside the name into `schema`. OpenAPI 3 documents often have that slip too."""
    if "schema" in old or "content" in old:
        return old
    return {
        "schema": {key: each for key, each in old.items() if key != "required"},
        **_swagger_style(old),
        **old,
    }


def swagger_body(parameters: list[Json], consumes: list[str]) -> Json:
    for each in parameters:
        if each["in"] == "body":
            media = {"schema": each.get("schema", {})}
            return each | {"content": dict.fromkeys(consumes or ["application/json"], media)}
    fields = [each for each in parameters if each["in"] == "formData"]
    if not fields:
        return {}
    required = [each["name"] for each in fields if is_set(each.get("required"))]
    properties = {each["name"]: each.get("schema") for each in fields}
    media = {
        "schema": {"type": "object", "properties": properties, "required": required},
        "encoding": {each["name"]: _swagger_style(each) for each in fields},
    }
    has_file = any(each.get("type") == "file" for each in fields)
    multipart = has_file or (_MULTIPART in consumes and FORM not in consumes)
    return {"required": bool(required), "content": {_MULTIPART if multipart else FORM: media}}


def _swagger_style(old: Json) -> Json:
    if old.get("type") != "array":
        return {}
    written = str(old.get("collectionFormat"))
    return {"explode": written == "multi"} | (
        {"style": _SWAGGER_STYLES[written]} if written in _SWAGGER_STYLES else {}
    )


_HEADERS = (
    *("authorization", "proxy-authorization", "cookie", "accept", "accept-encoding", "host", "expect"),
    *("content-type", "content-length", "transfer-encoding", "connection", "upgrade", "te"),
    # These would turn the request into another operation, of another level.
    *("x-http-method-override", "x-http-method", "x-method-override"),
)
_CREDENTIAL_NAME = re.compile(r"(x[-_])?(api[-_]?key|((access|auth|api)[-_]?)?token)", re.IGNORECASE)
_CREDENTIAL_TEXT = re.compile(
    r"\s*(an? |the |your )?(auth\w*|api|bearer|oauth\w*) (access )?(token|key)", re.IGNORECASE
)


class ReservedParameters:
    """The parameters that are not a model's to fill: credentials, and what the request itself decides."""

    def __init__(self, document: ApiDocument, server: Server) -> None:
        self._signs_in = server.auth is not None
        self._names = api_keys(document) | {("header", name.lower()) for name in (*_HEADERS, *server.headers)}
        fixed = parse_qsl((server.base_url or "").partition("?")[2], keep_blank_values=True)
        self._names |= {("query", name.lower()) for name, _ in fixed}
        if server.auth and server.auth.name:
            self._names.add((server.auth.type, server.auth.name.lower()))
        self.in_query = tuple(sorted(name for place, name in self._names if place == "query"))

    def covers(self, place: str, name: str, description: str) -> bool:
        if (place, name.lower()) in self._names:
            return True
        if place == "path" or not self._signs_in or not _CREDENTIAL_NAME.fullmatch(name):
            return False
        # Outside a header, `token` is as often a page's or an invitation's, so the text must say it too.
        return place == "header" or _CREDENTIAL_TEXT.match(description) is not None


_UNSAFE_PATH = re.compile(r"[{}\x00-\x1f]|(^|/)\.\.?(/|$)")


def usable(url: str | None) -> str | None:
    """The URL, if it is whole and would pass as a `base_url`."""
    try:
        return servers.checked_url(url) if url and "{" not in url else None
    except ValueError:
        return None


def url_of(operation: ApiOperation, server: Server, home: str | None) -> str:
    """`home` is the document's own server. Raises `UnusableOperation`."""
    if _UNSAFE_PATH.search(PLACEHOLDER.sub("x", operation.path)):
        raise UnusableOperation("its path has a stray brace, a control character or a dot segment")
    base = server.base_url or _documented(operation, server, home)
    return servers.joined(base, operation.path.partition("#")[0])


def _documented(operation: ApiOperation, server: Server, home: str | None) -> str:
    own = operation.own_server
    base = usable(urljoin(home or "", own)) if own else home
    if not base:
        raise UnusableOperation("the document gives no whole URL for it; set `base_url`")
    if (server.auth or server.headers) and not (home and servers.origin(base) == servers.origin(home)):
        raise UnusableOperation(
            f"it names a server of its own, {servers.origin(base)}, which the upstream's credential"
            " and headers are not meant for; include it in an upstream with that `base_url`"
        )
    return base
