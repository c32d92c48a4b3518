"""A call's result as MCP gives it."""

from contextlib import suppress
from typing import Any

import msgspec

from reach_workers.calls import Result
from reach_workers.client.session import LedgerClient
from reach_workers.client.transport import Undelivered
from reach_workers.errors import Unavailable
from reach_workers.gateway.mcp.wire import Json
from reach_workers.gateway.problems import answer_to
from reach_workers.results import content
from reach_workers.results.summary import json_text


async def tool_result(result: Result, session: LedgerClient, full: bool = False) -> Json:
    """Only for a result that the caller may see."""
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
    """An image is longer than any `max_chars`, yet it is not text that would flood a model."""
    try:
        data = await session.data(result.call_id)
    except Unavailable as error:
        return _text_only(answer_to(Undelivered(error, result.call_id, result.executed))[1])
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
    """An API's own object can pass for a block, with annotations that a client would refuse."""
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
