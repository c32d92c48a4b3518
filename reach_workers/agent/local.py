"""`Agent`: the loop in your own process."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

import msgspec

from reach_workers.agent.loop import AgentLoop
from reach_workers.agent.models import model_class
from reach_workers.agent.runs import AgentCall, Run, read_checkpoint
from reach_workers.calls import DEFAULT_MAX_WAIT, CallError, OnProgress, Progress, Result
from reach_workers.catalog.budgets import Allowance, Reservation
from reach_workers.catalog.definitions import AgentConfig, agent_defaults
from reach_workers.client import AsyncReach, Reach, ToolInfo
from reach_workers.client.requests import new_call_id
from reach_workers.errors import ConfigError, Unavailable
from reach_workers.events import Note
from reach_workers.settings import Settings
from reach_workers.traces import clean_traceparent, trace_id_in

if TYPE_CHECKING:
    from reach_workers.agent.models.client import Model

P = ParamSpec("P")
OnCheckpoint = Callable[[Run], object]

# Just under the 24 hours for which the ledger knows a req_id.
_REMEMBERED_SECONDS = 23.5 * 3600
_FORGOTTEN = "This call is too old to tell whether it ran, so it is not repeated. Check, or tell the user."
_POLL_SECONDS = 1
_EARLIER_TURNS = 49


def _like_the_client(
    method: Callable[Concatenate["Agent", P], Coroutine[Any, Any, Run]],
) -> Callable[Concatenate["Agent", P], Run]:
    """Blocks with a `Reach`; with an `AsyncReach` it is to be awaited."""

    @wraps(method)
    def run(agent: "Agent", /, *args: P.args, **kwargs: P.kwargs) -> Any:
        work = method(agent, *args, **kwargs)
        return agent.reach.complete(work) if isinstance(agent.reach, Reach) else work

    return run


class Agent:
    """Answers requests with a model and the tools that `reach` may use. Safe to share.

    `options` are those of an agent in the registry, such as `base_url`, `json_mode` and `max_steps`.
    """

    def __init__(
        self,
        reach: Reach | AsyncReach,
        model: str,
        instructions: str = "",
        *,
        api_key: str | None = None,
        **options: Any,
    ) -> None:
        try:
            given = {"model": model, "instructions": instructions, **options}
            self._config = config = msgspec.convert(agent_defaults(given) | given, AgentConfig)
        except msgspec.ValidationError as error:
            raise ConfigError(f"The agent's options are wrong: {error}.") from None
        if config.client_certificate:
            raise ConfigError("Only an agent in the registry can present a `client_certificate`.")
        env = Settings.load().env
        self.reach = reach
        try:
            self._url = config.url(env)
        except ValueError as error:
            raise ConfigError(f"{model} has no address: {error}.") from None
        self._key = (api_key or env.get(config.key_variable or "", "")).strip() or None
        if not self._key and (config.credential_env or config.needs_key(self._url)):
            raise ConfigError(f"{model} needs a key: set {config.key_variable or 'api_key'}.")
        self._model_class = model_class(config)

    async def arun(
        self,
        request: str,
        *,
        user: str | None = None,
        after: Run | None = None,
        background: Sequence[str] = (),
        trace_id: str | None = None,
        traceparent: str | None = None,
        approval_wait: float = 0,
        on_progress: OnProgress | None = None,
        on_checkpoint: OnCheckpoint | None = None,
    ) -> Run:
        """Works on a request until it is answered, a budget is spent, or a call needs approval.

        `after` is the previous run of the same conversation. A decision is awaited for `approval_wait`
        seconds; after that the run comes back as `need_approval`, for `resume`.
        """
        if not request.strip():
            raise ValueError("The request is empty.")
        if after and after.user != user:
            raise ValueError("A conversation is private to its user, and `after` is another user's run.")
        run_id = new_call_id()
        run = Run(
            id=run_id, trace_id=trace_id or trace_id_in(traceparent) or run_id, request=request, user=user
        )
        run.traceparent = clean_traceparent(traceparent)
        run.background = [background] if isinstance(background, str) else list(background)
        if after:
            run.history = [*after.history[-_EARLIER_TURNS:], after.exchange]
        return await self.aresume(
            run, approval_wait=approval_wait, on_progress=on_progress, on_checkpoint=on_checkpoint
        )

    async def aresume(
        self,
        checkpoint: Run | str | bytes,
        *,
        approval_wait: float = 0,
        on_progress: OnProgress | None = None,
        on_checkpoint: OnCheckpoint | None = None,
    ) -> Run:
        """Continues a run that paused, failed or crashed, without repeating a call that it has made."""
        run = read_checkpoint(checkpoint.checkpoint if isinstance(checkpoint, Run) else checkpoint)
        reach = self.reach.asynchronous if isinstance(self.reach, Reach) else self.reach
        host = _ClientHost(reach, run, on_progress, on_checkpoint)
        model = await asyncio.to_thread(self._connect)
        try:
            if not run.begun:
                untrusted = bool(run.history or run.background)
                await reach.begin(run.request, user=run.user, untrusted=untrusted, trace_id=run.trace_id)
            while (await AgentLoop(self._config, model, host, run).advance()).status == "need_approval":
                if not await host.await_decisions(approval_wait):
                    break
        except Unavailable as error:
            run.status, run.error = "error", str(error)
        finally:
            await model.close()
        return run

    def _connect(self) -> "Model":
        from reach_workers.agent.models.providers import Server, http_client

        server = Server(self._url, self._key, http_client())
        return self._model_class(self._config, server)

    run = _like_the_client(arun)
    resume = _like_the_client(aresume)


class _ClientHost:
    def __init__(
        self, reach: AsyncReach, run: Run, on_progress: OnProgress | None, on_checkpoint: OnCheckpoint | None
    ) -> None:
        self._reach = reach
        self._run = run
        self._on_progress = on_progress
        self._on_checkpoint = on_checkpoint

    async def tools(self, query: str | None, k: int) -> list[ToolInfo]:
        return await self._reach.tools(query, k=k, user=self._run.user)

    async def call(self, action: AgentCall, step: int, seconds: float) -> Result:
        # By its id where possible: under its req_id, a rejected call would be asked for again.
        result = await self._follow(action.call_id) if action.call_id else None
        if result is None or not result.tool_name:
            result = await self._make(action, step, seconds)
        if (
            result.error
            and result.error.type == "Unavailable"
            and result.executed == "unknown"
            and not result.attempts
        ):
            raise Unavailable(result.error.message)
        return result

    async def _follow(self, call_id: str) -> Result:
        result = await self._reach.wait(call_id, 0)
        while result.status == "pending":
            result = await self._reach.wait(call_id, _POLL_SECONDS)
        return result

    async def _make(self, action: AgentCall, step: int, seconds: float) -> Result:
        run = self._run
        if run.steps and time.time() - run.steps[-1].at > _REMEMBERED_SECONDS:
            error = CallError("Expired", _FORGOTTEN, False)
            return Result(call_id=f"{run.id}-{action.key}", status="error", error=error, executed="unknown")
        return await self._reach.call(
            action.name,
            action.arguments,
            user=run.user,
            req_id=f"run-{run.id}-{action.key}",
            trace_id=run.trace_id,
            traceparent=run.traceparent,
            step=step,
            max_wait=max(0, min(seconds, DEFAULT_MAX_WAIT)),
        )

    async def await_decisions(self, seconds: float) -> bool:
        """Whether every call that paused the run has ended in time."""
        parked = self._run.open_calls
        for action in parked:
            self.report(Progress(self._run.id, len(self._run.steps), None, action.approval_url, "approval"))
        if not seconds:
            return False
        results = await asyncio.gather(*(self._reach.wait(each.call_id or "", seconds) for each in parked))
        return all(result.status != "need_approval" for result in results)

    async def reserve(self, wanted: Reservation) -> Allowance:
        return await self._reach.reserve(wanted.id, wanted.most, least=wanted.least, user=wanted.user_id)

    async def save(self, run: Run, notes: list[Note]) -> None:
        if self._on_checkpoint and asyncio.iscoroutine(
            saving := await asyncio.to_thread(self._on_checkpoint, run)
        ):
            await saving
        if notes:
            await self._reach.annotate(notes)

    def report(self, progress: Progress) -> None:
        if self._on_progress:
            # As for a call: a callback that raises must not end the run.
            asyncio.get_running_loop().call_soon(self._on_progress, progress)
