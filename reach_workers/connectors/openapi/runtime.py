"""Tools that come from an OpenAPI document. `catalog.openapi.wire` has their settings."""

import msgspec

from reach_workers.calls import Outcome
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.http.auth import with_query
from reach_workers.connectors.http.sender import Route, Sender
from reach_workers.connectors.http.spec import Server
from reach_workers.connectors.openapi.pages import Page, Pager, PageReader
from reach_workers.connectors.openapi.requests import RequestWriter
from reach_workers.connectors.openapi.spec import ApiEndpoint
from reach_workers.results.aside import aside_if_large
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.connector import Runtime
from reach_workers.sandbox.protocol import Job


class Plan:
    def __init__(self, operation: Operation) -> None:
        endpoint = msgspec.convert(operation.config, ApiEndpoint)
        self.route = Route(operation, endpoint.method, endpoint.idempotency_header)
        self.writer = RequestWriter(endpoint)
        self.pager = endpoint.pagination and Pager(
            endpoint.pagination, endpoint, operation, self.writer.taken
        )
        if self.pager:
            self.route.reader = PageReader(operation, writes=self.route.writes)


class OpenApi(Runtime[Plan]):
    async def start(self) -> None:
        self._sender = Sender(msgspec.convert(self.sandbox.spec.config, Server), self.sandbox)
        await self._sender.credentials.warm()

    def prepare(self, operation: Operation) -> Plan:
        return Plan(operation)

    async def run(self, job: Job, plan: Plan, shaper: Shaper) -> Outcome:
        arguments = msgspec.json.decode(job.arguments)
        request = plan.writer.request(arguments)
        if not plan.pager:
            return await self._sender.send(plan.route, request, job, shaper)
        request.url = with_query(request.url, plan.pager.extra_query(arguments))
        outcome = await self._sender.send(plan.route, request, job, page := Page(shaper))
        if outcome.error:
            return outcome
        about = outcome, page, arguments, job.call_id, self.sandbox.scrubber
        return await aside_if_large(len(page.content), plan.pager.wrapped, *about)


CONNECTOR = OpenApi
