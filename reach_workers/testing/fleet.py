"""A registry on a real fleet that shares nothing with the project's own."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from reach_workers.admission import Admission
from reach_workers.calls import CallError, ErrorType, Result
from reach_workers.catalog.definitions import Catalog
from reach_workers.client import Reach
from reach_workers.client.requests import read_request
from reach_workers.devstack.local_stack import LocalStack
from reach_workers.errors import ConfigError, Denied
from reach_workers.ledger import Ledger
from reach_workers.settings import Settings

_OWN_STATE = ("REACH_REDIS_URL", "REACH_DATABASE_URL", "REACH_HOME", "REACH_URL")


class LocalFleet:
    """`with LocalFleet() as fleet:` runs the registry of the project in `root`, in a temporary home.

    Tools get the variables in `env` and in the environment, and none from `.env`.
    """

    url: str  # of its Redis
    settings: Settings

    def __init__(
        self,
        registry: str | Path | None = None,
        *,
        root: str | Path = ".",
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._project = Settings.load(Path(root))
        self._registry = self._project.root / registry if registry else self._project.registry
        self._env = dict(env or {})
        self._clients: dict[str, Reach] = {}
        if given := [name for name in _OWN_STATE if name in self._env]:
            raise ConfigError(f"A test fleet keeps its own state. Leave out {', '.join(given)}.")

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            self.settings = self._isolated(undo.enter_context(TemporaryDirectory(prefix="reach-test-")))
            self._stack = undo.enter_context(LocalStack(self.settings))
            self.url = self._stack.url
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._clients.clear()
        self._undo.close()

    def client(self, agent: str) -> Reach:
        if agent not in self._clients:
            self._clients[agent] = self._undo.enter_context(Reach(self.url, agent=agent))
        return self._clients[agent]

    def assert_refused(
        self,
        tool: str,
        arguments: Any = None,
        *,
        agent: str,
        user: str | None = None,
        error: ErrorType = "Forbidden",
    ) -> Result:
        """The error type must match: otherwise a misspelt tool or agent would pass for a refusal."""
        return self._assert(f"be refused as {error}", tool, arguments, agent, user)

    def assert_needs_approval(
        self, tool: str, arguments: Any = None, *, agent: str, user: str | None = None
    ) -> Result:
        """The call is left waiting, for `approve` or `reject`."""
        return self._assert("need approval", tool, arguments, agent, user)

    def approve(self, waiting: Result, *, person: str) -> Result:
        """Returns the call's final result. Raises `Denied` if this person may not decide it."""
        return self._decide(waiting.call_id, person, True, None)

    def reject(self, waiting: Result, *, person: str, reason: str | None = None) -> Result:
        return self._decide(waiting.call_id, person, False, reason)

    def _isolated(self, home: str) -> Settings:
        # The processes read `.env` themselves, and a blank variable hides its line.
        blanked = dict.fromkeys(self._project.env, "")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("REACH_")}
        own = {"REACH_HOME": home, "REACH_REGISTRY": str(self._registry)}
        kernel = {"REACH_UNCONFINED": "1"} if self._project.unconfined else {}
        return Settings(self._project.root, blanked | inherited | kernel | self._env | own)

    def _assert(self, expected: str, tool: str, arguments: Any, agent: str, user: str | None) -> Result:
        """Only a call that cannot run is sent, so a failing test does no harm."""
        __tracebackhide__ = True
        outcome, why = self._predict(tool, arguments, agent, user)
        if outcome == expected:
            result = self.client(agent).call(tool, arguments, user=user)
            outcome, why = _outcome(result.error, result.status == "need_approval"), result.for_model()
        if outcome != expected:
            caller = f"{agent} for {user}" if user else agent
            raise AssertionError(f"{tool}, called by {caller}, should {expected}, but would {outcome}: {why}")
        return result

    def _predict(self, tool: str, arguments: Any, agent: str, user: str | None) -> tuple[str, str]:
        fields = {"tool_name": tool, "arguments": arguments, "agent_id": agent, "user_id": user}
        call, malformed = read_request(fields)
        decision = malformed or self._admission().admit(call)
        if isinstance(decision, CallError):
            return _outcome(decision, False), decision.message
        return _outcome(None, call.approval is not None), call.rule

    def _decide(self, call_id: str, person: str, approve: bool, reason: str | None) -> Result:
        parked = self._stack.on_ledger(lambda ledger: ledger.parked(call_id))
        if not parked:
            raise AssertionError(f"The call {call_id} does not await approval.")
        if not self._admission().may_decide(parked.call, person):
            raise Denied(f"{person} may not decide this call of {parked.call.tool_name}.")
        self._stack.on_ledger(lambda ledger: ledger.decide(call_id, person, approve, reason))
        return self.client(parked.call.agent_id or "").wait(call_id)

    def _admission(self) -> Admission:
        return Admission(self._stack.on_ledger(Ledger.catalog) or Catalog([]))


def _outcome(error: CallError | None, waits: bool) -> str:
    return f"be refused as {error.type}" if error else "need approval" if waits else "run at once"
