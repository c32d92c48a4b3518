"""Tools that YAML declares as one HTTP request."""

import re
from collections import defaultdict
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BeforeValidator, PlainValidator

from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import Operation, SandboxSpec, Tool
from reach_workers.connectors.base import Connector
from reach_workers.connectors.http.spec import HttpEndpoint, Placement, RequestPart, Server
from reach_workers.registry import servers
from reach_workers.registry.documents import Problems, advice, plain
from reach_workers.registry.fields import Entry, Flag, Key, Text, any_case, field, text
from reach_workers.registry.models import ToolEntry
from reach_workers.registry.tools import Part, Project, define_tool, make_binding, with_masks

_PLACEHOLDER = re.compile(r"\{\+?([^{}]+)\}")  # in {+path}, the value may hold slashes
LEVELS = {"GET": "L1", "HEAD": "L1", "DELETE": "L3"}


def _idempotency_header(value: Any) -> str | None:
    if plain(value) is False:
        return None
    if not (isinstance(value, str) and re.fullmatch(servers.HEADER_NAME, value.strip())):
        raise ValueError("must be the name of a header, or false")
    return value.strip()


def _endpoint(value: Any) -> str:
    if re.search(r"[{}#\x00-\x1f]", _PLACEHOLDER.sub("", written := text(value))):
        raise ValueError("must be a URL or path with {placeholders}, and no stray brace, '#' or line break")
    if _is_whole(written):
        return servers.checked_url(value)
    servers.refuse_key_in_query(value)
    return written


def _is_whole(endpoint: str) -> bool:
    return "://" in endpoint.partition("?")[0]


class PlacementEntry(Entry):
    name: Text | None = field(None, "Its name upstream. In a body, a dotted name nests.")
    place: Annotated[RequestPart, any_case()] | None = field(None, "Where it goes.", alias="in")


IdempotencyHeader = Annotated[str | None, PlainValidator(_idempotency_header, json_schema_input_type=str)]
Method = Annotated[Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"], any_case()]
NameOrPlacement = Annotated[
    PlacementEntry,
    BeforeValidator(
        lambda value: value if isinstance(value, dict) else {"name": text(value)},
        json_schema_input_type=PlacementEntry | str,
    ),
]


class DownloadFields(Entry):
    as_file: Flag = field(False, "Whether the response is stored as a file, and the result is its handle.")

    def check_as_file(self) -> None:
        """Not a validator, since these may come from different overrides."""
        for name in ("mask", "output_format", "result_path", "success_when") if self.as_file else ():
            if getattr(self, name):
                raise self.problem(
                    name, f"`{name}` cannot look into a file, so it does not go with `as_file`"
                )


class EndpointTool(ToolEntry, DownloadFields):
    endpoint: Annotated[str, BeforeValidator(_endpoint)] = field(..., "A path under base_url, or a full URL.")
    method: Method = field("GET", "The HTTP method, which also sets the default level.")
    auth: servers.AuthSetting | None = field(None, "How to sign in, for a tool without an upstream.")
    headers: servers.HeaderValues = field({}, "Headers to send with every request.")
    request: dict[Key, NameOrPlacement] = field({}, "For each argument, its name upstream or {name, in}.")
    idempotency_header: IdempotencyHeader = field("Idempotency-Key", "The header sent with writes, or false.")


class HttpConnector(Connector):
    section = None
    tool_key = "endpoint"
    tool_model = EndpointTool
    sends_http = True

    @classmethod
    def load_tools(
        cls, entries: list[EndpointTool], project: Project, parts: dict[str, Part], problems: Problems
    ) -> None:
        # The tools of an upstream share a sandbox, and any other tool has its own.
        groups: dict[tuple[str, bool], list[EndpointTool]] = defaultdict(list)
        for entry in entries:
            if not entry.upstream or entry.upstream in project.upstreams:  # else the upstream has problems
                groups[entry.upstream or entry.name, bool(entry.upstream)].append(entry)
        for (name, shared), group in groups.items():
            server = project.upstreams[name].build(Server) if shared else Server(auth=group[0].auth)
            tools = []
            for entry in group:
                with problems:
                    tools.append((entry, _operation(entry, server)))
            sandbox = _sandbox(name, server, [operation for _, operation in tools], project)
            for entry, operation in tools:
                with problems:
                    _check_origin(entry, operation.config["url"], server, tools[0][1].config["url"])
                    parts[entry.source.place.file].add(make_binding(operation, sandbox, project), entry)


def _operation(entry: EndpointTool, server: Server) -> Operation:
    if entry.upstream and entry.auth:
        raise entry.problem("auth", "a tool with an upstream signs in as that upstream; move `auth` there")
    if entry.auth and entry.auth.user_kind:
        raise entry.problem("auth", "people connect to an upstream, not to one tool; move `auth` to one")
    tool, shaping = define_tool(
        entry, level=LEVELS.get(entry.method, "L2"), null_clears=entry.method == "PATCH"
    )
    url = _whole_url(entry, server)
    request = _placements(entry, tool, url, entry.method)
    _check_placeholders(entry, tool, url, request)
    entry.check_as_file()
    settings = entry.stated("headers", "idempotency_header", "as_file")
    endpoint = HttpEndpoint(method=entry.method, url=url, request=request, **settings)
    return Operation(tool=tool, config=msgspec.to_builtins(endpoint), shaping=shaping)


def _sandbox(name: str, server: Server, operations: list[Operation], project: Project) -> SandboxSpec:
    network = servers.addresses_of(server) | {servers.address(each.config["url"]) for each in operations}
    sandbox = SandboxSpec(
        name=name,
        kind="http",
        config=msgspec.to_builtins(server),
        code=project.code if any(each.shaping.summary_function for each in operations) else None,
        secrets=servers.secrets_of(server),
        network=tuple(sorted(network)),
    )
    return with_masks(sandbox, project, *(each.config for each in operations))


def _whole_url(entry: EndpointTool, server: Server) -> str:
    if _is_whole(entry.endpoint):
        return entry.endpoint
    if not server.base_url:
        raise entry.problem(
            "endpoint", "`endpoint` must be a full URL, unless the tool's upstream has a base_url"
        )
    return servers.joined(server.base_url, entry.endpoint)


def _check_origin(entry: EndpointTool, url: str, server: Server, first_url: str) -> None:
    if not (server.auth or server.headers or server.client_certificate):
        return
    home, elsewhere = servers.origin(server.base_url or first_url), servers.origin(url)
    if elsewhere != home:
        message = f"this would send the credential or headers of {entry.upstream!r}, meant for {home}"
        raise entry.problem("endpoint", f"{message}, to {elsewhere}; give that host an upstream of its own")


def _arguments(tool: Tool) -> list[str]:
    return [*schemas.properties(tool.input_schema), *tool.bind]


def _placements(entry: EndpointTool, tool: Tool, url: str, method: str) -> dict[str, Placement]:
    if not entry.states("request"):
        return {}
    usual: RequestPart = "query" if method in ("GET", "HEAD", "DELETE", "OPTIONS") else "body"
    arguments, placeholders = _arguments(tool), _PLACEHOLDER.findall(url)
    for name in entry.request.keys() - arguments:
        raise entry.problem(
            "request", f"`request` names {name!r}, which is no argument; {advice(name, arguments)}"
        )
    taken: dict[Placement, str] = {}
    for argument in arguments:
        wish = entry.request[argument].stated("name", "place") if argument in entry.request else {}
        name = wish.get("name", argument)
        placement = Placement(name=name, place=wish.get("place", "path" if name in placeholders else usual))
        if placement.place == "path" and name not in placeholders:
            raise entry.problem(
                "request", f"{argument!r} goes into the path, but the endpoint has no {{{name}}}"
            )
        if placement.place == "header" and not re.fullmatch(servers.HEADER_NAME, name):
            raise entry.problem("request", f"{name!r} is not a valid header name")
        if taken.setdefault(placement, argument) != argument:
            raise entry.problem(
                "request", f"{taken[placement]!r} and {argument!r} would both be sent as {name!r}"
            )
    return {argument: placement for placement, argument in taken.items() if argument in entry.request}


def _check_placeholders(entry: EndpointTool, tool: Tool, url: str, request: dict[str, Placement]) -> None:
    fillers = {name: name for name in _arguments(tool) if name not in request}
    fillers |= {placement.name: name for name, placement in request.items() if placement.place == "path"}
    certain = {*schemas.required(tool.input_schema), *schemas.defaults(tool.input_schema), *tool.bind}
    for placeholder in _PLACEHOLDER.findall(url):
        if placeholder not in fillers:
            hint = advice(placeholder, fillers) if fillers else "add it to `input_schema`"
            raise entry.problem("endpoint", f"no argument fills {{{placeholder}}}; {hint}")
        if fillers[placeholder] not in certain:
            message = (
                f"{fillers[placeholder]!r} is part of the endpoint, so make it required, or give it a default"
            )
            raise entry.problem("endpoint", message)
