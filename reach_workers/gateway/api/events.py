"""The routes that send and follow events from outside."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import StreamingResponse

from reach_workers.client.requests import new_event
from reach_workers.client.transport import EVENT_STREAM
from reach_workers.errors import Denied, ReachError
from reach_workers.gateway.api.routing import ApiRequest, ApiRoute
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.http_io import STREAM_HEADERS, HttpProblem, malformed, read_as, sse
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


class EventsQuery(Struct, forbid_unknown_fields=True):
    types: Annotated[str, Meta(max_length=500, description="Globs, with commas between.")] | None = None
    after: Position | None = None


async def send_event(request: ApiRequest) -> Receipt:
    """Send an event

    The agent needs the type in its `sends_events`. For 24 hours a repeat of the `id` is answered with
    `duplicate` and starts nothing; with another type or data it is a `Conflict`.
    """
    sender, given = _agent(request.identity), request.body
    try:
        return await request.services.events.send(sender, new_event(given.id, given.type, given.data))
    except EventTooLarge as error:
        raise HttpProblem(413, "TooLarge", str(error)) from None
    except EventConflict as error:
        raise HttpProblem(409, "Conflict", str(error)) from None
    except InboxFull as error:
        raise HttpProblem(503, "Overloaded", str(error)) from None
    except ValueError as error:
        raise malformed(error) from None


async def follow_events(request: ApiRequest) -> StreamingResponse:
    """Follow events

    Server-sent events, of the types in the agent's `follows_events`: from now on, or after the position in
    `Last-Event-ID` or `after` (`start` is the oldest that is kept). Each `message` is an event. A `gap` says
    that some are no longer kept, and a `position` only moves the id on.
    """
    last_id = request.headers.get(b"last-event-id", b"").decode("latin-1")
    resumed = read_as({"after": last_id or None}, EventsQuery).after
    pages = request.services.events.follow(
        _agent(request.identity), resumed or request.query.after, request.query.types
    )
    first = await anext(pages)  # before the status is sent, as it may be refused
    return StreamingResponse(_stream(request, first, pages), media_type=EVENT_STREAM, headers=STREAM_HEADERS)


async def _stream(
    request: ApiRequest, first: EventPage, pages: AsyncGenerator[EventPage]
) -> AsyncGenerator[bytes]:
    """Ends if the key is revoked, the agent loses the right, or Redis is down. A reconnect says which."""
    async with aclosing(pages):
        yield _frames(first)
        with suppress(ReachError):
            async for page in pages:
                await request.services.authenticate(request.headers)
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


ROUTES = [
    ApiRoute(
        "POST", "/v1/events", send_event, Receipt, body=NewEvent, errors=(403, 409), body_bytes=_BODY_BYTES
    ),
    ApiRoute(
        "GET",
        "/v1/events",
        follow_events,
        OutsideEvent,
        query=EventsQuery,
        errors=(403,),
        headers={"Last-Event-ID": Position},
        streams_events=True,
    ),
]
