"""Events from outside: taking them in, and streaming them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import StreamingResponse

from reach_workers.client import transport as wire
from reach_workers.client.requests import new_event
from reach_workers.errors import Denied, ReachError
from reach_workers.gateway.api.operation import Asked, Operation
from reach_workers.gateway.api.replies import STREAM_HEADERS, sse
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.bodies import malformed, read_as
from reach_workers.gateway.problems import Problem
from reach_workers.inbox import (
    MAX_EVENT_BYTES,
    EventConflict,
    EventPage,
    EventTooLarge,
    NewEvent,
    OutsideEvent,
    Position,
    Receipt,
)
from reach_workers.ledger.streams import InboxFull

_BODY_BYTES = 4 * MAX_EVENT_BYTES  # escapes and indentation do not count against an event


class Following(Struct, forbid_unknown_fields=True):
    types: Annotated[str, Meta(max_length=500, description="Globs, with commas between.")] | None = None
    after: Position | None = None


async def send_event(asked: Asked) -> Receipt:
    """Send an event

    The agent needs the type in its `sends_events`. For 24 hours a repeat of the `id` is answered with
    `duplicate` and starts nothing; with another type or data it is a `Conflict`.
    """
    sender, given = _agent(asked.identity), asked.body
    try:
        return await asked.services.events.send(sender, new_event(given.id, given.type, given.data))
    except EventTooLarge as error:
        raise Problem(413, "TooLarge", str(error)) from None
    except EventConflict as error:
        raise Problem(409, "Conflict", str(error)) from None
    except InboxFull as error:
        raise Problem(503, "Overloaded", str(error)) from None
    except ValueError as error:
        raise malformed(error) from None


async def follow_events(asked: Asked) -> StreamingResponse:
    """Follow events

    Server-sent events, of the types in the agent's `follows_events`: from now on, or after the position in
    `Last-Event-ID` or `after` (`start` is the oldest that is kept). Each `message` is an event. A `gap` says
    that some are no longer kept, and a `position` only moves the id on.
    """
    resumed = read_as({"after": asked.request.headers.get("last-event-id") or None}, Following).after
    pages = asked.services.events.follow(
        _agent(asked.identity), resumed or asked.query.after, asked.query.types
    )
    first = await anext(pages)  # before the status is sent, as it may be refused
    return StreamingResponse(
        _stream(asked, first, pages), media_type=wire.EVENT_STREAM, headers=STREAM_HEADERS
    )


async def _stream(asked: Asked, first: EventPage, pages: AsyncGenerator[EventPage]) -> AsyncGenerator[bytes]:
    """Ends when the key or the grant does, or Redis is away. Connecting again tells the reader which."""
    async with aclosing(pages):
        yield _frames(first)
        with suppress(ReachError):
            async for page in pages:
                await asked.services.authenticator.from_headers(asked.headers)
                yield _frames(page)


def _frames(page: EventPage) -> bytes:
    frames = [sse("message", event, event.position) for event in page.events]
    if not page.events or page.events[-1].position != page.position:
        frames.append(
            sse("gap" if page.gap_until else "position", {"position": page.position}, page.position)
        )
    return b"".join(frames)


def _agent(identity: Identity) -> str | None:
    if identity.user or identity.person:  # events are not kept apart by user
        raise Denied("Events take an agent's own key or token, not a person's or one that is tied to a user.")
    return identity.agent


OPERATIONS = [
    Operation(
        "POST", "/v1/events", send_event, Receipt, body=NewEvent, errors=(403, 409), body_bytes=_BODY_BYTES
    ),
    Operation(
        "GET",
        "/v1/events",
        follow_events,
        OutsideEvent,
        query=Following,
        errors=(403,),
        headers={"Last-Event-ID": Position},
        streams_events=True,
    ),
]
