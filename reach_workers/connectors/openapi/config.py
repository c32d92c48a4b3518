"""The `openapi` upstream: one tool for each operation of a document, all in one sandbox."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec.structs import replace
from pydantic import GetPydanticSchema, WrapValidator, model_validator

from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import MAX_TOOLS, Operation, SandboxSpec
from reach_workers.connectors.base import Connector
from reach_workers.connectors.http.config import LEVELS, DownloadFields, IdempotencyHeader
from reach_workers.connectors.http.spec import Server
from reach_workers.connectors.openapi.arguments import ArgumentCollector, add_body, offering_handles
from reach_workers.connectors.openapi.document import ApiDocument, UnusableOperation, prose, sentences
from reach_workers.connectors.openapi.ids import with_id_kinds
from reach_workers.connectors.openapi.operations import (
    ApiOperation,
    ReservedParameters,
    operations,
    server_url,
    url_of,
    usable,
    version,
)
from reach_workers.connectors.openapi.schemas import SchemaNode, SchemaResolver
from reach_workers.connectors.openapi.spec import PAGE_QUERY, ApiEndpoint, Pagination
from reach_workers.registry import servers
from reach_workers.registry.documents import Place, Problems, advice, plain, too_many_tools
from reach_workers.registry.fields import Entry, Expression, Integer, Key, Text, Words, any_case, field
from reach_workers.registry.models import ImportingUpstream, ToolFields
from reach_workers.registry.tools import ImportFilter, Part, Project, define_tool, make_binding, tool_names
from reach_workers.results.encoding import collector_paused

HOW_TO_PAGE = "For more, call again with the same arguments plus those in the result's `next_page`."

# TRACE would echo the credential, and CONNECT opens a tunnel.
_METHOD = re.compile(r"(?!TRACE$|CONNECT$)[A-Z][A-Z_-]*")
_PAGINATION_TAKES = {
    "cursor": {"parameter", "next", "more"},
    "page": {"parameter", "items", "more", "start"},
    "offset": {"parameter", "items", "more", "start"},
    "link": {"next", "more", "keep"},
}


class PaginationEntry(Entry):
    type: Annotated[Literal["cursor", "page", "offset", "link"], any_case()] = field(
        ..., "How the API pages."
    )
    parameter: Text | None = field(None, "The parameter that picks a page. The default is the type's name.")
    next: Expression | None = field(None, "JMESPath to the next cursor or link.")
    items: Expression | None = field(None, "JMESPath to the items of a page.")
    more: Expression | None = field(None, "JMESPath that is true while there are more pages.")
    start: Integer | None = field(None, "The first page or offset.", ge=0)
    keep: Words = field((), "Parameters of a link to keep, although the document does not declare them.")

    @model_validator(mode="after")
    def _suits_its_type(self) -> Self:
        others = self.model_fields_set - {"type", *_PAGINATION_TAKES[self.type]}
        self.refuse(sorted(others), f"has no meaning for pagination of type {self.type}")
        if self.type == "cursor" and not self.next:
            raise ValueError("pagination of type cursor needs `next`: where the response has the next cursor")
        return self


def _pagination(value: Any, validate: Any) -> Pagination | None:
    """`false` turns it off, and a type alone stands for `{type: ...}`."""
    if plain(value) is False:
        return None
    entry: PaginationEntry = validate(value if isinstance(value, dict) else {"type": value})
    return entry.build(Pagination, parameter=None if entry.type == "link" else entry.type)


PaginationSetting = Annotated[
    Pagination | None,
    GetPydanticSchema(lambda _, handler: handler.generate_schema(PaginationEntry)),
    WrapValidator(_pagination, json_schema_input_type=PaginationEntry | str),
]


class OperationFields(Entry):
    """What may be set for a whole API, or for some of its operations."""

    pagination: PaginationSetting = field(None, "How to get the next page, or false.")
    idempotency_header: IdempotencyHeader = field("Idempotency-Key", "The header sent with writes, or false.")


class OperationOverrides(ToolFields, OperationFields, DownloadFields):
    headers: servers.HeaderValues = field({}, "Headers to send with the operation.")
    content_type: Text | None = field(None, "Which of the operation's media types to send.")
    allow_slashes: Words = field((), "The path parameters whose values may hold slashes.")


class OpenApiUpstream(ImportingUpstream, OperationFields):
    openapi: Text = field(..., "The OpenAPI document, such as specs/shop.yaml.")
    overrides: dict[Key, OperationOverrides] = field({}, "Fields to set on the tools that each glob matches.")  # type: ignore[assignment]


class OpenApiConnector(Connector):
    sends_http = True

    @classmethod
    def entry_model(cls, key: str) -> type[OpenApiUpstream]:
        return OpenApiUpstream

    @classmethod
    def load_entry(cls, name: str, entry: OpenApiUpstream, project: Project) -> Part:
        with collector_paused():
            return _OpenApiImporter(name, entry, project).part()


def _open(entry: OpenApiUpstream, project: Project) -> ApiDocument:
    if "://" in entry.openapi:
        raise entry.problem("openapi", "`openapi` must be a file; save the document in the registry's specs/")
    folder = Path(project.code.folder)
    starts = (folder, (folder / entry.place_of("openapi").file).parent, folder.parent)
    paths = (Path(os.path.normpath(start / entry.openapi)) for start in starts)
    if not (path := next(filter(os.path.exists, paths), None)):
        raise entry.problem("openapi", f"the registry has no file {entry.openapi!r}")
    document = ApiDocument(path, folder)
    if not re.match(r"[23](\.|$)", version(document.root)):
        message = "is not an OpenAPI document: it needs `openapi: 3.x` or `swagger: '2.0'` at its top"
        raise entry.problem("openapi", f"{entry.openapi} {message}")
    return document


class _OpenApiImporter:
    def __init__(self, upstream: str, entry: OpenApiUpstream, project: Project) -> None:
        self._upstream, self._entry, self._project = upstream, entry, project
        self._server = entry.build(Server)
        self._document = _open(entry, project)
        self._home = usable(server_url(self._document.root))
        self._outlines = SchemaResolver(self._document)
        self._withheld = ReservedParameters(self._document, self._server)
        self._named = _NamedArguments()
        self._faults: list[str] = []

    def part(self) -> Part:
        selector, problems, imported = (
            ImportFilter(self._upstream, self._entry, OperationOverrides),
            Problems(),
            [],
        )
        for name, described, entry in self._chosen(selector):
            try:
                with problems:
                    imported.append((self._operation(name, described, entry), described, entry))
            except (UnusableOperation, ValueError, RecursionError) as reason:
                self._faults.append(f"{name} ({described.label}) is not imported: {reason}")
        problems.raise_any()
        self._named.check()
        part = self._sealed(imported)
        warnings = (prose(f"{self._entry.openapi}: {fault}") for fault in self._faults)
        part.warnings = [*warnings, *selector.unmatched()]
        return part

    def _chosen(
        self, selector: ImportFilter[OperationOverrides]
    ) -> list[tuple[str, ApiOperation, OperationOverrides]]:
        every = list(operations(self._document, self._faults))
        if not every:
            self._faults.append("it has no operations under `paths`")
        elif not (self._server.base_url or self._home or any(usable(each.own_server) for each in every)):
            raise self._entry.problem(
                "openapi", "the document gives no whole URL of a server; set `base_url`"
            )
        chosen = []
        names = tool_names(self._upstream, ((each.name, each.label) for each in every))
        for name, each in zip(names, every, strict=True):
            facets = (each.label, *(f"tag:{tag}" for tag in each.tags))
            if (entry := selector.choose(name, each.name, facets=facets)) is not None:
                chosen.append((name, each, entry))
            if len(chosen) > MAX_TOOLS:
                raise too_many_tools(self._entry.source.place)
        return chosen

    def _operation(self, name: str, described: ApiOperation, entry: OperationOverrides) -> Operation:
        if not _METHOD.fullmatch(described.method):
            raise UnusableOperation(f"{described.method} requests are never sent")
        arguments = ArgumentCollector(self._document, self._outlines, entry.bind)
        endpoint = self._paged(self._endpoint(described, entry, arguments), entry, arguments)
        tool, shaping = define_tool(
            self._suited(entry, endpoint, arguments),
            name=name,
            upstream=self._upstream,
            description=described.description,
            group=next(iter(described.tags), self._upstream),
            level=LEVELS.get(described.method, "L2"),
            null_clears=described.method == "PATCH",
            input_schema=arguments.schema(),
            upstream_defaults=not entry.states("input_schema"),
        )
        if endpoint.pagination:
            tool = replace(tool, description=sentences(tool.description, HOW_TO_PAGE))
        operation = Operation(tool=tool, config=msgspec.to_builtins(endpoint), shaping=shaping)
        msgspec.json.encode(operation)  # half a surrogate pair fails here, and costs only this operation
        return operation

    def _endpoint(
        self, described: ApiOperation, entry: OperationOverrides, arguments: ArgumentCollector
    ) -> ApiEndpoint:
        entry.check_as_file()
        url = url_of(described, self._server, self._home)
        declared, raw_body = described.inputs()
        arguments.declared = {each["name"] for each in declared}
        settings = self._entry.stated("idempotency_header") | entry.stated(
            "idempotency_header", "headers", "as_file"
        )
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
        for name in entry.allow_slashes:
            self._named.note(
                entry, "allow_slashes", name, [p.argument for p in parameters if p.place == "path"]
            )
            parameters = tuple(
                replace(p, allow_reserved=True) if (p.place, p.argument) == ("path", name) else p
                for p in parameters
            )
        body = add_body(raw_body, arguments, self._withheld, wanted := entry.content_type)
        if wanted:
            self._named.note(entry, "content_type", wanted, [body.media_type] if body else [])
        accept = {"Accept": kind} if "accept" not in given and (kind := described.accept()) else {}
        return replace(endpoint, parameters=parameters, body=body, headers=accept | endpoint.headers)

    def _paged(
        self, endpoint: ApiEndpoint, entry: OperationOverrides, arguments: ArgumentCollector
    ) -> ApiEndpoint:
        source = entry if entry.states("pagination") else self._entry
        if not (wish := source.pagination):
            return endpoint
        paging = paging_of(wish, endpoint, arguments, chosen=source is entry)
        if wish.parameter:
            others = arguments.named.keys() - {wish.parameter}
            self._named.note(source, "pagination", wish.parameter, [wish.parameter] if paging else others)
        return replace(endpoint, pagination=paging)

    def _suited(
        self, entry: OperationOverrides, endpoint: ApiEndpoint, arguments: ArgumentCollector
    ) -> OperationOverrides:
        """An override may cover many operations, and each takes the part that is about its own arguments."""
        if not entry.stated("bind", "sensitive", "input_schema"):
            return entry
        known = {
            *arguments.named,
            *(each.argument for each in (endpoint.body.fields if endpoint.body else ())),
        }
        for name in schemas.properties(entry.input_schema or {}).keys() - known:
            if not arguments.others:
                message = f"`input_schema` names {name!r}, which {endpoint.url} does not take"
                raise entry.problem("input_schema", f"{message}; {advice(name, known)}")

        def suits(key: str, name: str) -> bool:
            argument = name if name in known else schemas.first_step(name)
            return self._named.note(entry, key, argument, known | {argument} if arguments.others else known)

        suited: dict[str, Any] = {}
        if entry.bind:
            suited["bind"] = {name: each for name, each in entry.bind.items() if suits("bind", name)}
        if entry.sensitive:
            suited["sensitive"] = tuple(name for name in entry.sensitive if suits("sensitive", name))
        return entry.model_copy(update=suited)

    def _sealed(self, imported: list[tuple[Operation, ApiOperation, OperationOverrides]]) -> Part:
        network = {servers.address(each.config["url"]) for each, *_ in imported}
        sandbox = SandboxSpec(
            name=self._upstream,
            kind="openapi",
            config=msgspec.to_builtins(self._server),
            code=self._project.code if any(each.shaping.summary_function for each, *_ in imported) else None,
            secrets=servers.secrets_of(self._server),
            network=tuple(sorted(network | servers.addresses_of(self._server))),
        )
        part = Part()
        tools = with_id_kinds(self._document, [(each.tool, described) for each, described, _ in imported])
        for (operation, _, entry), tool in zip(imported, tools, strict=True):
            binding = make_binding(replace(operation, tool=tool), sandbox, self._project)
            part.add(offering_handles(binding), entry, self._entry.source.place)
        return part


class _NamedArguments:
    """Names in the registry that need not suit every operation they cover, but must suit one."""

    def __init__(self) -> None:
        self._offered: dict[tuple[Place, str, str], tuple[Entry, set[str]]] = {}

    def note(self, entry: Entry, key: str, name: str, offered: Collection[str]) -> bool:
        self._offered.setdefault((entry.place_of(key), key, name), (entry, set()))[1].update(offered)
        return name in offered

    def check(self) -> None:
        problems = Problems()
        for (_, key, name), (entry, offered) in self._offered.items():
            if name not in offered:
                message = f"`{key}` names {name!r}, which none of its operations takes"
                problems.add(entry.problem(key, f"{message}; {advice(name, sorted(offered))}"))
        problems.raise_any()


def paging_of(
    wish: Pagination, endpoint: ApiEndpoint, arguments: ArgumentCollector, *, chosen: bool
) -> Pagination | None:
    """None if the operation has no pages. `chosen` means that an override names it, so less is assumed."""
    if wish.type == "link":
        if not chosen and (endpoint.method != "GET" or endpoint.url.partition("?")[0].endswith("}")):
            return None
        outline = SchemaNode({"type": "string"}, "Only as `next_page` gives it.")
        return replace(wish, parameter=arguments.add(PAGE_QUERY, "link", outline, required=False))
    inputs = [each for each in endpoint.parameters if chosen or each.place == "query"]
    inputs += endpoint.body.fields if chosen and endpoint.body else ()
    argument = next((each.argument for each in inputs if wish.parameter in (each.name, each.argument)), None)
    if not argument:
        return None
    return replace(wish, parameter=argument, start=_start(wish, arguments.defaults.get(argument)))


def _start(wish: Pagination, default: object) -> int | None:
    if wish.start is not None or wish.type == "cursor":
        return wish.start
    return int(str(default)) if str(default).isdecimal() else int(wish.type == "page")
