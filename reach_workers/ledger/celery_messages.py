"""Celery's wire format on Redis: the names of queues, and the messages on them."""

import json
import re
from base64 import b64decode
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct

from reach_workers.calls import MAX_ARGUMENT_BYTES

TASK_NAME = "reach.call"
_OURS = re.compile(rb'\{"headers":\{"task":"reach\.run","lang":"py","id":"([A-Za-z0-9_-]+)"')
USABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
# Kombu puts a message with a priority on a list of its own, beside the queue.
_PRIORITY_SUFFIXES = [f"\x06\x16{step}" for step in (3, 6, 9)]
# Decoding holds up the worker's loop. Kombu's escapes make up to three times as much of any script's text.
_MAX_BODY_BYTES = 4 * MAX_ARGUMENT_BYTES
_LATER = ("chain", "chord", "callbacks")
_Body = tuple[list[Any], dict[str, Any], dict[str, Any] | None]  # args, kwargs, canvas


class CeleryTask(Struct):
    """A message from `send_task`. With a `problem`, it gets an error envelope."""

    id: str
    fields: dict[str, Any] = {}
    expires_at: float | None = None  # in seconds since 1970
    problem: str | None = None
    too_large: bool = False
    followers: list[str] = []  # the later tasks of a refused chain or chord, which its sender waits for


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


def tool_of(queue: str) -> str:
    return queue.removeprefix("reach.").partition("\x06")[0]


def own_call_id(message: bytes) -> str | None:
    """The call id in a message that the ledger released; None for one from `send_task`."""
    found = _OURS.match(message)
    return found[1].decode() if found else None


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
    args, task.fields, canvas = msgspec.convert(body, _Body)
    task.fields.setdefault("traceparent", headers.get("traceparent"))  # from Celery's instrumentation
    later = [(canvas or {}).get(key) for key in _LATER]
    task.followers = _task_ids(later)
    if headers.get("task") != TASK_NAME or args:
        task.problem = f"Send the task as send_task({TASK_NAME!r}, kwargs=request, queue=...)."
    elif headers.get("eta") or any(later) or (canvas or {}).get("errbacks"):
        task.problem = (
            "Chains, chords, links and ETAs are not supported. Send a plain task, or a group of them."
        )
    elif headers.get("expires"):
        expires = datetime.fromisoformat(headers["expires"])
        task.expires_at = expires.replace(tzinfo=expires.tzinfo or UTC).timestamp()


def _decode(body: bytes) -> Any:
    """Kombu wraps a Decimal, a date or a UUID in an object. Admission must see the value."""
    decoded = msgspec.json.decode(body)  # kombu would let NaN through
    if b'"__type__"' not in body:
        return decoded
    from kombu.utils.json import loads

    try:
        return loads(body)  # type: ignore[no-untyped-call]
    except Exception as error:  # each of kombu's types fails in a way of its own
        raise ValueError(str(error)) from error


def _id_in(value: Any) -> str:
    return str(value) if isinstance(value, str | UUID) else ""


def _task_ids(canvas: Any) -> list[str]:
    """Of every signature in a canvas, however its groups, chords and links nest."""
    if isinstance(canvas, list):
        return [each for part in canvas for each in _task_ids(part)]
    if not isinstance(canvas, dict):
        return []
    if canvas.get("subtask_type") and isinstance(parts := canvas.get("kwargs"), dict):
        return _task_ids(list(parts.values()))
    if not isinstance(options := canvas.get("options"), dict):
        return []
    return [*filter(None, [_id_in(options.get("task_id"))]), *_task_ids(options.get("link"))]


def probe_tool(worker_id: str) -> str:
    """Served like a tool, by this worker alone."""
    return f"reach.probe.{worker_id}"
