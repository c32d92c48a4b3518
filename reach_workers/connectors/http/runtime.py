"""HTTP tools that are declared in YAML. `catalog.http` has their settings."""

from typing import Any

import msgspec

from reach_workers.calls import Outcome
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.http.requests import UrlTemplate, form, header_value, refusal
from reach_workers.connectors.http.sender import Request, Route, Sender
from reach_workers.connectors.http.spec import HttpEndpoint, Server
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.connector import Runtime
from reach_workers.sandbox.protocol import Job

_WITHOUT_BODY = ("GET", "HEAD", "DELETE", "OPTIONS")


class Plan:
    def __init__(self, operation: Operation, server: Server) -> None:
        self._endpoint = endpoint = msgspec.convert(operation.config, HttpEndpoint)
        self.route = Route(operation, endpoint.method, endpoint.idempotency_header)
        self._url = UrlTemplate(endpoint.url)
        self._has_body = self.route.method not in _WITHOUT_BODY
        given = {name.lower(): value for name, value in (server.headers | endpoint.headers).items()}
        self._content_type = given.get("content-type", "application/json")

    def request(self, arguments: dict[str, Any]) -> Request:
        placed, in_url = self._endpoint.request, self._url.names
        path = {name: arguments.get(name) for name in in_url}
        rest = {name: value for name, value in arguments.items() if name not in placed and name not in in_url}
        query, body = ([], rest) if self._has_body else (list(rest.items()), {})
        headers = self._endpoint.headers.copy()
        for name in filter(arguments.__contains__, placed):
            to, value = placed[name], arguments[name]
            if to.place == "path":
                path[to.name] = value
            elif to.place == "query":
                query.append((to.name, value))
            elif to.place == "body":
                _nest(body, to.name, value)
            elif value is not None:
                headers[to.name] = header_value(name, value)
        request = Request(self._url.fill(path, form(query) if query else ""), headers)
        return self._with_body(request, body) if body or self._has_body else request

    def _with_body(self, request: Request, body: dict[str, Any]) -> Request:
        request.headers["Content-Type"] = self._content_type
        is_form = self._content_type.startswith("application/x-www-form-urlencoded")
        request.body = form(body.items()).encode() if is_form else msgspec.json.encode(body)
        return request


class Http(Runtime[Plan]):
    async def start(self) -> None:
        self._server = msgspec.convert(self.sandbox.spec.config, Server)
        self._sender = Sender(self._server, self.sandbox)
        await self._sender.credentials.warm()

    def prepare(self, operation: Operation) -> Plan:
        return Plan(operation, self._server)

    async def run(self, job: Job, plan: Plan, shaper: Shaper) -> Outcome:
        request = plan.request(msgspec.json.decode(job.arguments))
        return await self._sender.send(plan.route, request, job, shaper)


def _nest(body: dict[str, Any], dotted: str, value: Any) -> None:
    *parents, last = dotted.split(".")
    for parent in parents:
        body = body.setdefault(parent, {})
        if not isinstance(body, dict):
            raise refusal(f"{parent} must be an object, since {dotted} goes inside it.")
    body[last] = value


CONNECTOR = Http
