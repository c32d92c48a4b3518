"""The tools of an MCP server, on stdio or over HTTP. `catalog.mcp` has its settings."""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from reach_workers.calls import Outcome
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.mcp.answers import Answers
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.connector import Runtime
from reach_workers.sandbox.protocol import Job

if TYPE_CHECKING:
    from reach_workers.connectors.mcp.session import Dialer, Session

_WARMING_SECONDS = 5
# Connecting gives up before the tool's timeout, after which nobody could say that nothing was sent.
_CONNECTING_SHARE = 0.8


class Plan(NamedTuple):
    name: str  # the server's own
    answers: Answers
    connect_seconds: float


class Mcp(Runtime[Plan]):
    async def start(self) -> None:
        """A server that is down does not fail the start: each call then reports it, and tries again."""
        self._dialer = self._new_dialer()
        self._session = self._new_session()
        await self._session.settled(_WARMING_SECONDS)

    async def describe(self) -> Any:
        try:
            return await self._session.tools()
        finally:
            await self._session.close()

    def prepare(self, operation: Operation) -> Plan:
        seconds = operation.tool.timeout_seconds * _CONNECTING_SHARE
        return Plan(operation.config["name"], Answers(operation.shaping), seconds)

    async def run(self, job: Job, plan: Plan, shaper: Shaper) -> Outcome:
        return await shaper.shape(plan.answers.value(await self._result(job, plan)), job.call_id)

    async def _result(self, job: Job, plan: Plan) -> dict[str, Any]:
        from reach_workers.connectors.mcp.troubles import NotDelivered

        try:
            return await self._call(job, plan)
        except NotDelivered:
            return await self._call(job, plan)

    async def _call(self, job: Job, plan: Plan) -> dict[str, Any]:
        if self._secrets is not self.sandbox.secrets and self._dialer.is_local:
            self._session.retire()  # a process got its secrets when it started
        if self._session.retired:
            self._session = self._new_session()
        arguments, report = msgspec.json.decode(job.arguments), partial(self.sandbox.report, job)
        return await self._session.call(plan.name, arguments, report, plan.connect_seconds, job.traceparent)

    # The SDK takes a second to import, and the worker reads this package too, for `program`.

    def _new_dialer(self) -> "Dialer":
        if "command" in self.sandbox.spec.config:
            from reach_workers.connectors.mcp.stdio import Stdio

            return Stdio(self.sandbox)
        from reach_workers.connectors.mcp.over_http import OverHttp

        return OverHttp(self.sandbox)

    def _new_session(self) -> "Session":
        from reach_workers.connectors.mcp.session import Session

        self._secrets = self.sandbox.secrets
        return Session(self._dialer)


CONNECTOR = Mcp
