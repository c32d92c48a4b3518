"""What the loop needs from the place where it runs: your own process, or a sandbox of the fleet.

In a sandbox the loop gets these things by sending a `HostRequest` to its worker. No request names a caller,
because the worker takes that from the call's record.
"""

from typing import Protocol

from msgspec import Raw, Struct

from reach_workers.agent.runs import AgentCall, ConversationTurn, Run
from reach_workers.calls import Progress, Result
from reach_workers.catalog.budgets import Allowance, Reservation
from reach_workers.client.transport import ToolInfo
from reach_workers.events import Note


class Host(Protocol):
    """Bound to one run and its caller. The coroutines raise `Unavailable` when the fleet is away."""

    async def tools(self, query: str | None, k: int) -> list[ToolInfo]: ...

    async def call(self, action: AgentCall, step: int, seconds: float) -> Result:
        """Returns when the call has ended or needs approval. The same `action.key` is the same call."""

    async def reserve(self, wanted: Reservation) -> Allowance:
        """Takes room in the cost budgets for a request to the model. Its note then says what it did cost."""

    async def save(self, run: Run, notes: list[Note]) -> None:
        """Adds the notes to the trace, and keeps the checkpoint."""

    def report(self, progress: Progress) -> None: ...


class HostRequest(Struct, tag=True):
    """A message from an agent's sandbox to its worker, which answers with a `HostReply`."""


class LoadRun(HostRequest):
    """Answered with `LoadedRun`."""


class FindTools(HostRequest):
    query: str | None
    k: int


class MakeCall(HostRequest):
    key: str
    tool: str
    arguments: str
    step: int


class ReserveCost(HostRequest):
    wanted: Reservation


class SaveRun(HostRequest):
    checkpoint: Raw
    notes: list[Note]
    exchange: ConversationTurn | None  # to add to the conversation, once the run has ended


class LoadedRun(Struct):
    checkpoint: str | None
    history: list[ConversationTurn]


class HostReply(Struct):
    value: Raw = Raw(b"null")
    problem: str | None = None


AnyHostRequest = LoadRun | FindTools | MakeCall | ReserveCost | SaveRun
