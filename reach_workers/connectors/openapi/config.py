"""The `openapi` upstream: one tool for each operation of a document, all in one sandbox."""

import os
import re
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec.structs import replace

from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import MAX_TOOLS, Operation, SandboxSpec
from reach_workers.connectors.http.config import LEVELS, idempotency_header
from reach_workers.connectors.openapi.arguments import ArgumentCollector, add_body
from reach_workers.connectors.openapi.document import ApiDocument, UnusableOperation, prose, sentences
from reach_workers.connectors.openapi.operations import (
    ApiOperation,
    ReservedParameters,
    operations,
    server_url,
    url_of,
    usable,
    version,
)
from reach_workers.connectors.openapi.pagination import HOW_TO_PAGE, pagination, paging_of
from reach_workers.connectors.openapi.schemas import SchemaResolver
from reach_workers.connectors.openapi.spec import ApiEndpoint
from reach_workers.registry import servers
from reach_workers.registry.documents import too_many_tools
from reach_workers.registry.fields import Fields, Readers, text, words
from reach_workers.registry.imported import Selection, import_readers, tool_names
from reach_workers.registry.nodes import Problems, advice
from reach_workers.registry.parts import Part, Project
from reach_workers.registry.tools import define_tool, make_binding

# TRACE would echo the credential, and CONNECT opens a tunnel.
_METHOD = re.compile(r"(?!TRACE$|CONNECT$)[A-Z][A-Z_-]*")


def openapi_readers(project: Project) -> Readers:
    own: Readers = {"pagination": pagination, "idempotency_header": idempotency_header}
    return {
        "openapi": text,
        **own,
        **import_readers(project, **own, headers=servers.headers, content_type=text, allow_slashes=words),
    }


def openapi_part(name: str, fields: Fields, project: Project) -> Part:
    return _Importer(name, fields, project).part()


def _open(fields: Fields, project: Project) -> ApiDocument:
    if "openapi" not in fields or "://" in fields["openapi"]:
        raise fields.problem(
            "openapi", "`openapi` must be a file; save the document in the registry's specs/"
        )
    folder = Path(project.code.folder)
    starts = (folder, (folder / fields.nodes["openapi"].file).parent, folder.parent)
    paths = (Path(os.path.normpath(start / fields["openapi"])) for start in starts)
    if not (path := next(filter(os.path.exists, paths), None)):
        raise fields.problem("openapi", f"the registry has no file {fields['openapi']!r}")
    document = ApiDocument(path, folder)
    if not re.match(r"[23](\.|$)", version(document.root)):
        message = "is not an OpenAPI document: it needs `openapi: 3.x` or `swagger: '2.0'` at its top"
        raise fields.problem("openapi", f"{fields['openapi']} {message}")
    return document


class _Importer:
    def __init__(self, upstream: str, fields: Fields, project: Project) -> None:
        self._upstream, self._fields, self._project = upstream, fields, project
        self._server = project.servers[upstream]
        self._document = _open(fields, project)
        self._home = usable(server_url(self._document.root))
        self._outlines = SchemaResolver(self._document)
        self._withheld = ReservedParameters(self._document, self._server)
        self._wishes = _Wishes()
        self._faults: list[str] = []

    def part(self) -> Part:
        selection, problems, imported = Selection(self._upstream, self._fields), Problems(), []
        written = {}
        for name, described, fields in self._chosen(selection):
            try:
                with problems:
                    imported.append(self._operation(name, described, fields))
                    written[imported[-1].tool.name] = fields
            except (UnusableOperation, ValueError, RecursionError) as reason:
                self._faults.append(f"{name} ({described.label}) is not imported: {reason}")
        problems.raise_any()
        self._wishes.check()
        part = self._sealed(imported)
        part.written = written
        warnings = (prose(f"{self._fields['openapi']}: {fault}") for fault in self._faults)
        part.warnings = [*warnings, *selection.unmatched()]
        return part

    def _chosen(self, selection: Selection) -> list[tuple[str, ApiOperation, Fields]]:
        every = list(operations(self._document, self._faults))
        if not every:
            self._faults.append("it has no operations under `paths`")
        elif not (self._server.base_url or self._home or any(usable(each.own_server) for each in every)):
            raise self._fields.problem(
                "openapi", "the document gives no whole URL of a server; set `base_url`"
            )
        chosen = []
        names = tool_names(self._upstream, ((each.name, each.label) for each in every))
        for name, each in zip(names, every, strict=True):
            facets = (each.label, *(f"tag:{tag}" for tag in each.tags))
            if (fields := selection.choose(name, each.name, facets=facets)) is not None:
                chosen.append((name, each, fields))
            if len(chosen) > MAX_TOOLS:
                raise too_many_tools(self._fields.node.place)
        return chosen

    def _operation(self, name: str, described: ApiOperation, fields: Fields) -> Operation:
        if not _METHOD.fullmatch(described.method):
            raise UnusableOperation(f"{described.method} requests are never sent")
        arguments = ArgumentCollector(self._document, self._outlines, fields.get("bind", {}))
        endpoint = self._paged(self._endpoint(described, fields, arguments), fields, arguments)
        tool, shaping = define_tool(
            self._suited(fields, endpoint, arguments),
            name=name,
            description=described.description,
            group=next(iter(described.tags), self._upstream),
            level=LEVELS.get(described.method, "L2"),
            input_schema=arguments.schema(),
            upstream_defaults="input_schema" not in fields,
        )
        if endpoint.pagination:
            tool = replace(tool, description=sentences(tool.description, HOW_TO_PAGE))
        operation = Operation(tool=tool, config=msgspec.to_builtins(endpoint), shaping=shaping)
        msgspec.json.encode(operation)  # half a surrogate pair fails here, and costs only this operation
        return operation

    def _endpoint(self, described: ApiOperation, fields: Fields, arguments: ArgumentCollector) -> ApiEndpoint:
        url = url_of(described, self._server, self._home)
        declared, raw_body = described.inputs()
        arguments.declared = {each["name"] for each in declared}
        settings = self._fields.pick("idempotency_header") | fields.pick("idempotency_header", "headers")
        endpoint = ApiEndpoint(method=described.method, url=url, withheld=self._withheld.in_query, **settings)
        given = {name.lower() for name in (*endpoint.headers, *self._server.headers)}
        if described.method not in ("GET", "HEAD", "OPTIONS") and endpoint.idempotency_header:
            given.add(endpoint.idempotency_header.lower())
        parameters = tuple(
            arguments.add_parameter(each)
            for each in declared
            if not self._withheld.covers(each["in"], each["name"], prose(each.get("description")))
            and not (each["in"] == "header" and each["name"].lower() in given)
        )
        for name in fields.get("allow_slashes", ()):
            self._wishes.note(
                fields, "allow_slashes", name, [p.argument for p in parameters if p.place == "path"]
            )
            parameters = tuple(
                replace(p, allow_reserved=True) if (p.place, p.argument) == ("path", name) else p
                for p in parameters
            )
        body = add_body(raw_body, arguments, self._withheld, wanted := fields.get("content_type"))
        if wanted:
            self._wishes.note(fields, "content_type", wanted, [body.media_type] if body else [])
        accept = {"Accept": kind} if "accept" not in given and (kind := described.accept()) else {}
        return replace(endpoint, parameters=parameters, body=body, headers=accept | endpoint.headers)

    def _paged(self, endpoint: ApiEndpoint, fields: Fields, arguments: ArgumentCollector) -> ApiEndpoint:
        source = fields if "pagination" in fields else self._fields
        if not (wish := source.get("pagination")):
            return endpoint
        paging = paging_of(wish, endpoint, arguments, chosen=source is fields)
        if wish.parameter:
            others = arguments.named.keys() - {wish.parameter}
            self._wishes.note(source, "pagination", wish.parameter, [wish.parameter] if paging else others)
        return replace(endpoint, pagination=paging)

    def _suited(self, fields: Fields, endpoint: ApiEndpoint, arguments: ArgumentCollector) -> Fields:
        """An override may cover many operations, and each takes the part that is about its own arguments."""
        if not fields.pick("bind", "sensitive", "input_schema"):
            return fields
        known = {
            *arguments.named,
            *(each.argument for each in (endpoint.body.fields if endpoint.body else ())),
        }
        for name in schemas.properties(fields.get("input_schema", {})).keys() - known:
            if not arguments.others:
                message = f"`input_schema` names {name!r}, which {endpoint.url} does not take"
                raise fields.problem("input_schema", f"{message}; {advice(name, known)}")

        def suits(key: str, name: str) -> bool:
            argument = name if name in known else schemas.first_step(name)
            return self._wishes.note(fields, key, argument, known | {argument} if arguments.others else known)

        values = dict(fields.values)
        if "bind" in fields:
            values["bind"] = {name: each for name, each in fields["bind"].items() if suits("bind", name)}
        if "sensitive" in fields:
            values["sensitive"] = tuple(name for name in fields["sensitive"] if suits("sensitive", name))
        return Fields(fields.node, values, fields.nodes)

    def _sealed(self, imported: list[Operation]) -> Part:
        network = {servers.address(each.config["url"]) for each in imported}
        sandbox = SandboxSpec(
            name=self._upstream,
            kind="openapi",
            config=msgspec.to_builtins(self._server),
            code=self._project.code if any(each.shaping.summary_function for each in imported) else None,
            secrets=servers.secrets_of(self._server),
            network=tuple(sorted(network | servers.addresses_of(self._server))),
        )
        part = Part()
        part.bindings = [make_binding(each, sandbox, self._project) for each in imported]
        part.places = dict.fromkeys((each.tool.name for each in imported), self._fields.node.place)
        return part


class _Wishes:
    """Names in the registry that need not suit every operation they cover, but must suit one."""

    def __init__(self) -> None:
        self._offered: dict[tuple[str, str, str], tuple[Fields, set[str]]] = {}

    def note(self, fields: Fields, key: str, name: str, offered: Collection[str]) -> bool:
        self._offered.setdefault((fields.nodes[key].place, key, name), (fields, set()))[1].update(offered)
        return name in offered

    def check(self) -> None:
        problems = Problems()
        for (_, key, name), (fields, offered) in self._offered.items():
            if name not in offered:
                message = f"`{key}` names {name!r}, which none of its operations takes"
                problems.add(fields.problem(key, f"{message}; {advice(name, sorted(offered))}"))
        problems.raise_any()
