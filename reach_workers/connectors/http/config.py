"""Tools that YAML declares as one HTTP request."""

import re
from collections import defaultdict
from typing import NamedTuple

import msgspec

from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import Operation, SandboxSpec, Tool
from reach_workers.connectors.http.spec import HttpEndpoint, Place, Placement, Server
from reach_workers.registry import servers
from reach_workers.registry.expanded import with_masks
from reach_workers.registry.fields import Fields, Readers, Unfit, choice, mapping, matching, record, text
from reach_workers.registry.nodes import Node, Problems, advice
from reach_workers.registry.parts import Part, Project
from reach_workers.registry.tools import define_tool, make_binding, tool_readers

_PLACEHOLDER = re.compile(r"\{\+?([^{}]+)\}")  # in {+path}, the value may hold slashes
LEVELS = {"GET": "L1", "HEAD": "L1", "DELETE": "L3"}
_header_name = matching(servers.HEADER_NAME, "the name of a header, or false")


def idempotency_header(node: Node) -> str | None:
    return None if node.value is False else _header_name(node)


def _endpoint(node: Node) -> str:
    written = text(node)
    if re.search(r"[{}#\x00-\x1f]", _PLACEHOLDER.sub("", written)):
        raise Unfit(node, "a URL or path with {placeholders}, and no stray brace, '#' or line break")
    if _is_whole(written):
        return servers.url(node)
    servers.refuse_key_in_query(node)
    return written


def _is_whole(endpoint: str) -> bool:
    return "://" in endpoint.partition("?")[0]


def _placement(node: Node) -> dict[str, str]:
    if not isinstance(node.value, dict):
        return {"name": text(node)}
    return record(node, {"name": text, "in": choice("path", "query", "header", "body")}).values


_FIELDS: Readers = {
    "method": choice("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"),
    "endpoint": _endpoint,
    "auth": servers.auth,
    "headers": servers.headers,
    "request": mapping(_placement),
    "idempotency_header": idempotency_header,
}


class _Draft(NamedTuple):
    """A tool whose sandbox is not settled until its upstream's other tools are read."""

    part: Part
    fields: Fields
    operation: Operation
    server: Server


class HttpTools:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._readers = {**tool_readers(project), **_FIELDS}
        self._drafts: dict[tuple[str, bool], list[_Draft]] = defaultdict(list)  # by sandbox

    def add(self, node: Node, part: Part) -> None:
        fields = record(node, self._readers, required=("name",))
        if "endpoint" not in fields:
            raise node.problem(
                f"{fields['name']} needs an `endpoint`, or a `handler` such as file.py:function"
            )
        if not (server := self._server(fields)):
            return
        method = fields.get("method", "GET")
        tool, shaping = define_tool(fields, level=LEVELS.get(method, "L2"))
        url = _whole_url(fields, server)
        request = _placements(fields, tool, url, method)
        _check_placeholders(fields, tool, url, request)
        endpoint = HttpEndpoint(
            method=method, url=url, request=request, **fields.pick("headers", "idempotency_header")
        )
        operation = Operation(tool=tool, config=msgspec.to_builtins(endpoint), shaping=shaping)
        self._drafts[tool.upstream or tool.name, bool(tool.upstream)].append(
            _Draft(part, fields, operation, server)
        )

    def finish(self, problems: Problems) -> None:
        """Gives each part its bindings."""
        for (name, _), drafts in self._drafts.items():
            configs = (draft.operation.config for draft in drafts)
            sandbox = with_masks(self._sandbox(name, drafts), self._project, *configs)
            home = servers.origin(drafts[0].server.base_url or drafts[0].operation.config["url"])
            for draft in drafts:
                with problems:
                    _check_origin(draft, home)
                draft.part.bindings.append(make_binding(draft.operation, sandbox, self._project))
                draft.part.places[draft.operation.tool.name] = draft.fields.node.place
                draft.part.written[draft.operation.tool.name] = draft.fields

    def _server(self, fields: Fields) -> Server | None:
        """None if the upstream has problems of its own."""
        if "upstream" not in fields:
            return Server(**fields.pick("auth"))
        if "auth" in fields:
            raise fields.problem(
                "auth", "a tool with an upstream signs in as that upstream; move `auth` there"
            )
        return self._project.servers.get(fields["upstream"])

    def _sandbox(self, name: str, drafts: list[_Draft]) -> SandboxSpec:
        server = drafts[0].server
        network = servers.addresses_of(server) | {
            servers.address(each.operation.config["url"]) for each in drafts
        }
        runs_code = any(each.operation.shaping.summary_function for each in drafts)
        return SandboxSpec(
            name=name,
            kind="http",
            config=msgspec.to_builtins(server),
            code=self._project.code if runs_code else None,
            secrets=servers.secrets_of(server),
            network=tuple(sorted(network)),
        )


def _whole_url(fields: Fields, server: Server) -> str:
    endpoint: str = fields["endpoint"]
    if _is_whole(endpoint):
        return endpoint
    if not server.base_url:
        raise fields.problem(
            "endpoint", "`endpoint` must be a full URL, unless the tool's upstream has a base_url"
        )
    return servers.joined(server.base_url, endpoint)


def _check_origin(draft: _Draft, home: str) -> None:
    elsewhere = servers.origin(draft.operation.config["url"])
    if elsewhere != home and (draft.server.auth or draft.server.headers):
        upstream = draft.fields["upstream"]
        message = (
            f"this would send the credential or headers of {upstream!r}, meant for {home}, to {elsewhere}"
        )
        raise draft.fields.problem("endpoint", f"{message}; give that host an upstream of its own")


def _arguments(tool: Tool) -> list[str]:
    return [*schemas.properties(tool.input_schema), *tool.bind]


def _placements(fields: Fields, tool: Tool, url: str, method: str) -> dict[str, Placement]:
    if "request" not in fields:
        return {}
    usual: Place = "query" if method in ("GET", "HEAD", "DELETE", "OPTIONS") else "body"
    arguments, placeholders = _arguments(tool), _PLACEHOLDER.findall(url)
    for name in fields["request"].keys() - arguments:
        raise fields.problem(
            "request", f"`request` names {name!r}, which is no argument; {advice(name, arguments)}"
        )
    taken: dict[Placement, str] = {}
    for argument in arguments:
        wish = fields["request"].get(argument, {})
        name = wish.get("name", argument)
        placement = Placement(name=name, place=wish.get("in", "path" if name in placeholders else usual))
        if placement.place == "path" and name not in placeholders:
            raise fields.problem(
                "request", f"{argument!r} goes into the path, but the endpoint has no {{{name}}}"
            )
        if placement.place == "header" and not re.fullmatch(servers.HEADER_NAME, name):
            raise fields.problem("request", f"{name!r} is not a valid header name")
        if taken.setdefault(placement, argument) != argument:
            raise fields.problem(
                "request", f"{taken[placement]!r} and {argument!r} would both be sent as {name!r}"
            )
    return {argument: placement for placement, argument in taken.items() if argument in fields["request"]}


def _check_placeholders(fields: Fields, tool: Tool, url: str, request: dict[str, Placement]) -> None:
    fillers = {name: name for name in _arguments(tool) if name not in request}
    fillers |= {placement.name: name for name, placement in request.items() if placement.place == "path"}
    certain = {*schemas.required(tool.input_schema), *schemas.defaults(tool.input_schema), *tool.bind}
    for placeholder in _PLACEHOLDER.findall(url):
        if placeholder not in fillers:
            hint = advice(placeholder, fillers) if fillers else "add it to `input_schema`"
            raise fields.problem("endpoint", f"no argument fills {{{placeholder}}}; {hint}")
        if fillers[placeholder] not in certain:
            message = (
                f"{fillers[placeholder]!r} is part of the endpoint, so make it required, or give it a default"
            )
            raise fields.problem("endpoint", message)
