"""Images, audio and files in a result, in the shapes of MCP's content blocks.

A tool's data may be one block or, as an MCP server gives it, `{"content": [...], "structuredContent": ...}`.
"""

import base64
import binascii
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from reach_workers.file import META_KEY, id_in, size_text
from reach_workers.results.encoding import decode_json
from reach_workers.results.summary import json_text

Block = dict[str, Any]

# Quick tests on compact JSON, which spare ordinary results a walk.
BLOB_HINT = re.compile(rb'"type":"(?:image|audio|resource)"')
BLOCK_HINT = re.compile(rb'"type":"(?:image|audio|resource|resource_link|text)"')

_RESULT_KEYS = {"content", "structuredContent", "isError", "_meta"}
_COMMON_KEYS = {"type", "annotations", "_meta"}
# type -> (keys that must hold a string, other keys)
_BLOCK_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "text": ({"text"}, set()),
    "image": ({"data", "mimeType"}, set()),
    "audio": ({"data", "mimeType"}, set()),
    "resource": (set(), {"resource"}),
    "resource_link": ({"uri", "name"}, {"title", "description", "mimeType", "size", "icons"}),
}
_TOP_KEYS = _RESULT_KEYS.union(_COMMON_KEYS, *(keys for both in _BLOCK_KEYS.values() for keys in both))
_FIRST_KEY = re.compile(rb'\{"(\w+)"')


def blob(data: bytes, mime_type: str) -> Block:
    """Binary data as a tool's result. A model is told its type and size; an MCP client gets all of it."""
    mime_type = mime_type.partition(";")[0].strip().lower() or "application/octet-stream"
    kind, encoded = mime_type.partition("/")[0], base64.b64encode(data).decode()
    if kind in ("image", "audio"):
        return {"type": kind, "data": encoded, "mimeType": mime_type}
    return {"type": "resource", "resource": {"uri": "reach://blob", "mimeType": mime_type, "blob": encoded}}


def may_hold_blobs(data: bytes) -> bool:
    return bool(BLOB_HINT.search(data)) and (b'"mimeType":' in data or b'"blob":"' in data)


def may_be_blocks(data: bytes) -> bool:
    first_key = _FIRST_KEY.match(data)
    return bool(first_key and first_key[1].decode() in _TOP_KEYS and BLOCK_HINT.search(data))


def content_blocks(data: Any) -> list[Block] | None:
    """The MCP content blocks that the data consists of, or None if it is ordinary JSON."""
    if _is_block(data):
        return [data]
    if not isinstance(data, dict) or not data.keys() <= _RESULT_KEYS:
        return None
    blocks = data.get("content")
    if isinstance(blocks, list) and (blocks or "structuredContent" in data) and all(map(_is_block, blocks)):
        return blocks
    return None


def _is_block(value: Any) -> bool:
    # Strict about keys: taking an API's own object for a block would drop its other fields.
    if (
        not isinstance(value, dict)
        or not isinstance(kind := value.get("type"), str)
        or kind not in _BLOCK_KEYS
    ):
        return False
    strings, others = _BLOCK_KEYS[kind]
    if kind == "resource" and not _is_resource(value.get("resource")):
        return False
    return value.keys() <= strings | others | _COMMON_KEYS and all(
        type(value.get(key)) is str for key in strings
    )


def _is_resource(value: Any) -> bool:
    return (
        isinstance(value, dict) and "uri" in value and isinstance(value.get("blob", value.get("text")), str)
    )


def payloads(value: Any) -> Iterator[tuple[Block, str, bytes]]:
    """For each blob at any depth: the object that holds its base64, the key, and the bytes."""
    pending = [value]
    for node in pending:
        if isinstance(node, list):
            pending += node
        elif not isinstance(node, dict):
            continue
        elif not (place := _payload(node)):
            pending += node.values()
        else:
            holder, key = place
            try:
                yield holder, key, base64.b64decode(holder[key], validate=True)
            except (binascii.Error, ValueError):
                continue  # not base64, so it is masked like any other text


def _payload(node: Block) -> tuple[Block, str] | None:
    kind = node.get("type")
    if kind in ("image", "audio") and isinstance(node.get("data"), str) and "mimeType" in node:
        return node, "data"
    if kind == "resource" and _is_resource(resource := node.get("resource")) and "blob" in node["resource"]:
        return resource, "blob"  # type: ignore[return-value]
    return None


def described(value: Any) -> Any:
    """A copy with a few words, such as "image/png, 12 KB", in place of each blob's base64."""
    if isinstance(value, list):
        return [described(item) for item in value]
    if not isinstance(value, dict):
        return value
    if not (place := _payload(value)):
        return {key: described(item) for key, item in value.items()}
    holder, key = place
    words = f"{holder.get('mimeType') or 'binary data'}, {size_text(len(holder[key].rstrip('=')) * 3 // 4)}"
    if _is_block(value):
        return value["_meta"][META_KEY] if id_in(value) else words
    return value | {key: words} if holder is value else value | {"resource": holder | {key: words}}


def readable(value: Any) -> Any:
    """What a model can read of data that is, or holds, content blocks."""
    blocks = content_blocks(value)
    if blocks is None:
        return described(value)
    parts = [block["text"] if block["type"] == "text" else described(block) for block in blocks]
    structured = value.get("structuredContent")
    if structured is not None and not any(_repeats(block.get("text"), structured) for block in blocks):
        parts.append(described(structured))
    if len(parts) == 1:
        return parts[0]
    return "\n".join(part if isinstance(part, str) else json_text(part) for part in parts)


def _repeats(text: str | None, structured: Any) -> bool:
    """Whether a text block only repeats the structured content, which some servers wrap in `result`."""
    if text is None:
        return False
    readings = [text]
    with suppress(ValueError, RecursionError):
        readings.append(decode_json(text))
    return any(structured in (each, {"result": each}) for each in readings)
