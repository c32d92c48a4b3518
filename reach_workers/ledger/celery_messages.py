"""Celery's wire format on Redis: the names of queues, and the messages on them."""

import json
import re
from base64 import b64decode
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple
from uuid import NAMESPACE_OID, UUID, uuid5

import msgspec
from msgspec import Struct

from reach_workers.calls import MAX_ARGUMENT_BYTES
from reach_workers.catalog.json_text import read_decimal

TASK_NAME = "reach.call"
USABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
# Kombu puts a message with a priority on a list of its own, beside the queue.
_PRIORITY_SUFFIXES = [f"\x06\x16{step}" for step in (3, 6, 9)]
# Decoding holds up the worker's loop. Kombu's escapes make up to three times as much of any script's text.
_MAX_BODY_BYTES = 4 * MAX_ARGUMENT_BYTES
_LINKS = ("callbacks", "errbacks", "chain", "chord")
_decode_json = msgspec.json.Decoder(float_hook=read_decimal).decode
_Body = tuple[list[Any], dict[str, Any], dict[str, Any] | None]  # args, kwargs, canvas


class TakenMessage(NamedTuple):
    """A message from `send_task`, which the ledger holds under `key`."""

    tool: bytes
    key: bytes
    text: bytes
    has_ended: int  # its call has ended, and what is linked to it is still to be sent


class CeleryTask(Struct):
    """A message from `send_task`. With a `problem`, it gets an error envelope."""

    id: str
    fields: dict[str, Any] = {}
    eta: float | None = None  # in seconds since 1970
    expires_at: float | None = None
    problem: str | None = None
    too_large: bool = False
    canvas: dict[str, Any] | None = None  # if anything is linked to it, its request for Celery's tracer


class _Properties(Struct):
    correlation_id: Any = None


class _KombuMessage(Struct):
    body: str
    headers: dict[str, Any] | None = None
    properties: _Properties = msgspec.field(default_factory=_Properties)
    content_type: str = msgspec.field(name="content-type", default="")


def queue_of(tool: str) -> str:
    return f"reach.{tool}"


def priority_queues_of(tool: str) -> list[str]:
    return [queue_of(tool) + suffix for suffix in _PRIORITY_SUFFIXES]


def signal_of(tool: str) -> str:
    """The list on which the ledger wakes a worker of this tool."""
    return f"reach:signal:{tool}"


def tool_of(queue: str) -> str:
    return queue.removeprefix("reach.")


def call_id_for(task_id: str) -> str:
    """A task's id is its call's, unless it is unfit for keys and URLs."""
    return task_id if USABLE_ID.fullmatch(task_id) else sha256(task_id.encode()).hexdigest()[:32]


def read_task(message: bytes) -> CeleryTask | None:
    """None for a message that is not a Celery task, so that there is nobody to answer."""
    try:
        # Celery quotes the arguments in a header, and msgspec would refuse a lone surrogate there.
        parsed = msgspec.convert(json.loads(message), _KombuMessage)
    except (ValueError, RecursionError):
        return None
    task = CeleryTask("")
    try:
        _read_into(task, parsed)
    except (ValueError, TypeError, RecursionError) as error:
        task.problem = f"The task message cannot be read: {error}"
    return task if task.id else None


def _read_into(task: CeleryTask, message: _KombuMessage) -> None:
    headers = message.headers or {}
    task.id = _id_in(_decode(msgspec.json.encode(headers.get("id") or message.properties.correlation_id)))
    if message.content_type != "application/json" or headers.get("compression"):
        task.problem = "Send the task as plain JSON: task_serializer='json', without compression."
        return
    if len(message.body) * 3 // 4 > _MAX_BODY_BYTES:
        task.problem, task.too_large = (
            f"The task is larger than {_MAX_BODY_BYTES >> 20} MiB. Send less.",
            True,
        )
        return
    body = _decode(b64decode(message.body))
    if isinstance(body, dict):  # protocol 1 has it all in one object
        headers = body | headers
        task.id = _id_in(headers.get("id")) or task.id
        body = (body.get("args") or [], body.get("kwargs") or {}, body)
    args, task.fields, embedded = msgspec.convert(body, _Body)
    task.fields.setdefault("traceparent", headers.get("traceparent"))  # from Celery's instrumentation
    task.canvas = _canvas(task.id, headers, embedded or {})
    if headers.get("task") != TASK_NAME or len(args) > 1:
        task.problem = f"Send the task as send_task({TASK_NAME!r}, kwargs=request, queue=...)."
        return
    if args:  # the result of the task before it
        task.fields.setdefault("arguments", args[0])
    task.eta, task.expires_at = _timestamp(headers.get("eta")), _timestamp(headers.get("expires"))


def _timestamp(text: Any) -> float | None:
    moment = datetime.fromisoformat(text) if text else None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() if moment else None


def _canvas(task_id: str, headers: dict[str, Any], embedded: dict[str, Any]) -> dict[str, Any] | None:
    links = {key: embedded.get(key) for key in _LINKS}
    if not any(links.values()):
        return None
    # A worker may die as it sends them, and another send them again. With the same id, a call runs once.
    numbers = count()
    for options in _options_in([links["callbacks"], links["errbacks"]]):
        options.setdefault("task_id", str(uuid5(NAMESPACE_OID, f"{task_id}/{next(numbers)}")))
    known = {key: headers.get(key) for key in ("root_id", "parent_id", "group_index", "ignore_result")}
    group = headers.get("group") or headers.get("taskset")
    return links | known | {"id": task_id, "task": TASK_NAME, "group": group, "delivery_info": {}}


def _decode(body: bytes) -> Any:
    """Kombu wraps a Decimal, a date or a UUID in an object. Admission must see the value."""
    decoded = _decode_json(body)  # kombu would let NaN through
    if b'"__type__"' not in body:
        return decoded
    from kombu.utils.json import loads

    try:
        return loads(body, partial(json.loads, parse_float=read_decimal))  # type: ignore[no-untyped-call]
    except Exception as error:  # each of kombu's types fails in a way of its own
        raise ValueError(str(error)) from error


def _id_in(value: Any) -> str:
    return str(value) if isinstance(value, str | UUID) else ""


def _options_in(canvas: Any) -> Iterator[dict[str, Any]]:
    """Of every task in a canvas, however its groups, chains and chords nest."""
    if isinstance(canvas, list):
        for part in canvas:
            yield from _options_in(part)
    elif isinstance(canvas, dict):
        if canvas.get("subtask_type") and isinstance(parts := canvas.get("kwargs"), dict):
            yield from _options_in(list(parts.values()))
        elif isinstance(options := canvas.get("options"), dict):
            yield options


def probe_tool(worker_id: str) -> str:
    """Served like a tool, by this worker alone."""
    return f"reach.probe.{worker_id}"
