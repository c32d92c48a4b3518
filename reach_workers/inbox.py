"""Events from outside, as senders, followers and triggers see them. The audit's own are in `events`."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from reach_workers.errors import ReachError

# Together they fit in one message to an agent.
MAX_EVENT_BYTES = 25_000
MAX_TRIGGER_PROMPT_CHARS = 6000

OLDEST = "start"
Position = Annotated[str, Meta(pattern=r"^(start|[0-9a-f]{8}-[0-9]{1,14})$", max_length=23)]


class NewEvent(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: Annotated[str, Meta(min_length=1, max_length=200, description="Yours; a repeat is taken once.")]
    type: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:/-]*$", max_length=200)]
    data: dict[str, Any] = field(default_factory=dict)


class OutsideEvent(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    type: str
    data: dict[str, Any]
    sender: str
    at: int = 0  # when it was accepted, in milliseconds since 1970
    position: str = ""  # to resume after it
    team: str = ""  # the sender's: only its agents and triggers get the event


class Receipt(Struct, frozen=True):
    position: str
    duplicate: bool


class EventPage(Struct, frozen=True):
    """What a follower gets at once."""

    events: list[OutsideEvent]
    position: str  # also past the events that were not for this follower
    gap_until: str | None = None  # events up to here were asked for, and are no longer kept


class EventTooLarge(ReachError, ValueError):
    """Send less, or a reference to the rest."""


class EventConflict(ReachError, ValueError):
    """The sender has used this id for another event."""


class EventsMissed(ReachError):
    """Catch up some other way, then follow again after `position`."""

    def __init__(self, position: str) -> None:
        super().__init__(f"Some events are no longer kept. Follow after {position} for those that are.")
        self.position = position
