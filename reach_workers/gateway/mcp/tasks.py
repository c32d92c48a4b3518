"""The tasks extension. A task is a call in the ledger, so every gateway process knows it."""

import re
import time

from reach_workers.calls import Result
from reach_workers.gateway.mcp.wire import INTERNAL_ERROR, Json
from reach_workers.store.rows import iso_time

AFTER_SECONDS = 0.5  # a call that ends sooner is answered at once
_KEPT_MS = 15 * 60_000  # from a call's end
_OUR_FAULT = ("InternalError", "WorkerLost")


def created(result: Result) -> Json:
    """The id holds the time as well, which the ledger's envelope lacks."""
    return described(f"{result.call_id}.{_now_ms():011x}", result) | {"resultType": "task"}


def call_id_of(task_id: str) -> str:
    """Empty, which names no call, for an id that `created` did not make."""
    found = re.fullmatch(r"(.+)\.[0-9a-f]{11}", task_id)
    return found[1] if found else ""


def described(task_id: str, result: Result) -> Json:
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
        task["statusMessage"] = f"{result.so_far} A person must approve a call at {result.approval_url}"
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
