"""`agent.<name>`: the agent loop, with the worker as its only way to tools, checkpoints and the trace."""

from typing import TYPE_CHECKING, TypeVar

import msgspec

from reach_workers.agent.host import (
    FindTools,
    HostReply,
    HostRequest,
    LoadedRun,
    LoadRun,
    MakeCall,
    ReserveCost,
    SaveRun,
)
from reach_workers.agent.loop import AgentLoop
from reach_workers.agent.models import model_class
from reach_workers.agent.runs import AgentCall, Run, read_checkpoint
from reach_workers.calls import Executed, Outcome, Progress, Result, failure
from reach_workers.catalog.budgets import Allowance, Reservation
from reach_workers.catalog.definitions import AgentConfig, Operation
from reach_workers.client.transport import ToolInfo
from reach_workers.connectors.http.network import client_certificate, httpx_options
from reach_workers.errors import Unavailable
from reach_workers.events import Note
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.protocol import Job, ProgressUpdate
from reach_workers.sandbox.runtime import Failed, Runtime, Sandbox

if TYPE_CHECKING:
    from reach_workers.agent.models.client import Model

T = TypeVar("T")


class PipeHost:
    def __init__(self, sandbox: Sandbox, job: Job) -> None:
        self._sandbox = sandbox
        self._job = job

    async def load(self) -> Run:
        """The run as its last attempt left it, or a new one."""
        job, loaded = self._job, await self._ask(LoadRun(), LoadedRun)
        if loaded.checkpoint:
            return read_checkpoint(loaded.checkpoint)
        request = msgspec.json.decode(job.arguments)["message"]
        return Run(
            id=job.call_id, trace_id=job.trace_id, request=request, user=job.user_id, history=loaded.history
        )

    async def tools(self, query: str | None, k: int) -> list[ToolInfo]:
        return await self._ask(FindTools(query, k), list[ToolInfo])

    async def call(self, action: AgentCall, step: int, seconds: float) -> Result:
        return await self._ask(MakeCall(action.key, action.name, action.arguments, step), Result)

    async def reserve(self, wanted: Reservation) -> Allowance:
        return await self._ask(ReserveCost(wanted), Allowance)

    async def save(self, run: Run, notes: list[Note]) -> None:
        exchange = None if run.status in ("running", "need_approval") else run.exchange
        await self._ask(SaveRun(msgspec.Raw(run.checkpoint), notes, exchange), type(None))

    def report(self, progress: Progress) -> None:
        self._sandbox.send(ProgressUpdate(self._job.id, progress))

    async def _ask(self, request: HostRequest, kind: type[T]) -> T:
        reply = await self._sandbox.ask(self._job, msgspec.json.encode(request))
        answer = msgspec.json.decode(reply, type=HostReply)
        if answer.problem:
            raise Unavailable(answer.problem)
        return msgspec.json.decode(answer.value, type=kind)


class Agents(Runtime[None]):
    async def start(self) -> None:
        self._config = msgspec.convert(self.sandbox.spec.config["brief"], AgentConfig)
        self._model_class = model_class(self._config)
        self._models: dict[tuple[str | None, str], Model] = {}
        self._model()

    def prepare(self, operation: Operation) -> None:
        return None

    async def run(self, job: Job, plan: None, shaper: Shaper) -> Outcome:
        host = PipeHost(self.sandbox, job)
        try:
            run = await AgentLoop(self._config, self._model(), host, await host.load()).advance()
        except Unavailable as error:
            raise Failed(failure("Unavailable", str(error), "unknown", transient=True)) from None
        if run.status == "need_approval":
            return Outcome(paused=True, upstream_ok=True)
        if run.status != "done":
            raise Failed(_unfinished(run))
        report = {"answer": run.answer, "steps": len(run.steps), "tokens": run.tokens, "cost": run.cost}
        return await shaper.shape(report, job.call_id)

    def _model(self) -> "Model":
        """One client for each value that the secrets have had, since a running job keeps its own."""
        from reach_workers.agent.models.providers import Server, http_client

        config, secrets, url = self._config, self.sandbox.secrets, self.sandbox.spec.config["url"]
        key = secrets.get(config.key_variable or "")
        certificate = client_certificate(config.client_certificate, secrets)
        if (key, certificate) not in self._models:
            http = http_client(**httpx_options(url, certificate))
            self._models[key, certificate] = self._model_class(config, Server(url, key, http, certificate))
        return self._models[key, certificate]


def _unfinished(run: Run) -> Outcome:
    """A run that hit a budget is an error too, so that a parent agent cannot take it for an answer."""
    fates = {each.executed if each.done else "unknown" for each in run.calls}
    executed: Executed = "yes" if "yes" in fates else "unknown" if "unknown" in fates else "no"
    # Not marked as the upstream's fault: an open breaker would also end the runs that wake from a pause.
    if run.error:
        return failure("UpstreamError", f"{run.without_sensitive(run.error)} {run.progress}", executed)
    if run.over_budget:
        return Outcome(error=msgspec.structs.replace(run.over_budget, message=run.answer), executed=executed)
    return failure("ToolError", run.without_sensitive(run.answer), executed)


RUNTIME = Agents
