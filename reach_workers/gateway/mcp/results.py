"""A call's result in MCP's forms: as a tool result, or as a task.

A task is simply a call in the ledger, so every gateway process knows it.
"""

import re
import time
from contextlib import suppress
from typing import Any

import msgspec

from reach_workers.calls import Result
from reach_workers.client.session import LedgerClient
from reach_workers.client.transport import Undelivered
from reach_workers.errors import Unavailable
from reach_workers.file import id_in
from reach_workers.gateway.http_io import error_reply
from reach_workers.gateway.mcp.protocol import INTERNAL_ERROR, Json
from reach_workers.results import content
from reach_workers.results.summary import json_text
from reach_workers.store.tables import iso_time

TASK_AFTER_SECONDS = 0.5  # a call that ends sooner is answered at once
_KEPT_MS = 15 * 60_000  # from a call's end
_OUR_FAULT = ("InternalError", "WorkerLost")


async def tool_result(result: Result, session: LedgerClient, full: bool = False) -> Json:
    """The caller must be allowed to see `result`: this may fetch its data without a check."""
    if result.status != "success":
        answer = _text_only(result)
    elif result.truncated:
        answer = await _of_oversize(result, session)
    elif full or result.summary is None:
        answer = _whole(result.data)
    else:
        answer = _summarised(result.data, result.summary, fits=True)
    envelope = answer["_meta"] = answer.get("_meta", {}) | result.to_dict()
    del envelope["data"]
    envelope.pop("summary", None)
    for name in ("req_id", "trace_id", "error"):
        if envelope[name] is None:
            del envelope[name]
    return answer


async def _of_oversize(result: Result, session: LedgerClient) -> Json:
    """Fetches the data for its images and files, which exceed any `max_chars` but flood no model."""
    try:
        data = await session.data(result.call_id)
    except Unavailable as error:
        return _text_only(error_reply(Undelivered(error, result.call_id, result.executed))[1])
    if data is None or not (content.BLOB_HINT.search(data) or content.may_be_blocks(data)):
        return _text_only(result)
    return _summarised(msgspec.json.decode(data), result.for_model(), fits=False)


def _text_only(result: Result) -> Json:
    return {"content": [_text(result.for_model())], "isError": result.status == "error"}


def _whole(data: Any, with_structure: bool = True) -> Json:
    blocks = _blocks(data)
    structure = data if blocks is None else data.get("structuredContent")
    answer: Json = {"content": [_text(data)], "isError": False} if blocks is None else _result(data, blocks)
    if as_structure := with_structure and isinstance(structure, dict):
        answer["structuredContent"] = structure
    if blocks and id_in(data):  # a client shows its model nothing of `_meta`
        answer["content"] = [*blocks, _text(content.described(data))]
    if blocks is not None and structure is not None:
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        if not texts or not (as_structure or any(_repeats(text, structure) for text in texts)):
            answer["content"] = [*blocks, _text(content.described(structure))]
    return answer


def _result(data: Json, blocks: list[Json]) -> Json:
    """For data that is itself an MCP result: these blocks, with its own `isError` and `_meta`."""
    meta = data.get("_meta") if "content" in data else None
    own = meta if isinstance(meta, dict) else {}
    return {"content": blocks, "isError": data.get("isError") is True, "_meta": own}


def _repeats(text: str, structure: Any) -> bool:
    with suppress(msgspec.DecodeError, RecursionError):
        return text == structure or bool(msgspec.json.decode(text) == structure)
    return False


def _summarised(data: Any, summary: str, fits: bool) -> Json:
    """Some clients show a model `structuredContent` in place of the text, so a summary goes without it."""
    shown = [_text(summary), *_blobs(data)]
    if _blocks(data) is None:
        return {"content": shown, "isError": False}
    if _text(content.readable(data))["text"] == summary:
        return _whole(data, with_structure=fits)  # the summary left nothing out
    return {"content": shown, "isError": data.get("isError") is True}


def _blocks(data: Any) -> list[Json] | None:
    """None also for an API's own object that looks like a block, but that a client would refuse as one."""
    if not (blocks := content.content_blocks(data)):
        return blocks
    extras = (block.get(name, {}) for block in blocks for name in ("annotations", "_meta"))
    return blocks if all(isinstance(extra, dict) for extra in extras) else None


def _blobs(data: Any) -> list[Json]:
    blobs = (_blob(holder, key) for holder, key, _ in content.payloads(data))
    return [blob for blob in blobs if content.content_blocks(blob)]


def _blob(holder: Json, key: str) -> Json:
    """Without the holder's other fields, which may be text of any length."""
    if key == "data":
        return {name: holder[name] for name in ("type", "data", "mimeType")}
    kept = {name: holder[name] for name in ("uri", "mimeType", "blob") if isinstance(holder.get(name), str)}
    return {"type": "resource", "resource": kept}


def _text(value: Any) -> Json:
    return {"type": "text", "text": value if isinstance(value, str) else json_text(value)}


def new_task(result: Result) -> Json:
    """A task must say when it was created and a `Result` does not, so the time goes into the task's id."""
    return describe_task(f"{result.call_id}.{_now_ms():011x}", result) | {"resultType": "task"}


def call_id_of(task_id: str) -> str:
    """Empty, which names no call, for an id that `new_task` did not make."""
    found = re.fullmatch(r"(.+)\.[0-9a-f]{11}", task_id)
    return found[1] if found else ""


def describe_task(task_id: str, result: Result) -> Json:
    """The task, without its result."""
    created_at, now = int(task_id.rpartition(".")[2], 16), _now_ms()
    task: Json = {
        "taskId": task_id,
        "status": _status(result),
        "createdAt": iso_time(created_at),
        "lastUpdatedAt": iso_time(max(created_at, now)),
        "ttlMs": max(_KEPT_MS, now - created_at + (0 if result.done else _KEPT_MS)),
        "pollIntervalMs": 2000 if result.status == "need_approval" else 500,
    }
    if result.status == "need_approval":
        task["statusMessage"] = f"{result.so_far} {result.awaited} at {result.approval_url}"
    elif task["status"] == "cancelled":
        task["statusMessage"] = result.for_model()
    elif task["status"] == "failed":
        task["error"] = {"code": INTERNAL_ERROR, "message": result.for_model()}
    return task


def _status(result: Result) -> str:
    kind = result.error.type if result.error else None
    if kind in _OUR_FAULT:
        return "failed"
    return "cancelled" if kind == "Cancelled" else "completed" if result.done else "working"


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
