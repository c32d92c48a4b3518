"""From an MCP tool result to a value: plain data where it can be, content blocks otherwise."""

from contextlib import suppress
from typing import Any

import msgspec

from reach_workers.calls import failure
from reach_workers.catalog.definitions import Shaping
from reach_workers.results import fields
from reach_workers.results.masking import MASK
from reach_workers.sandbox.connector import Failed


class Answers:
    def __init__(self, shaping: Shaping) -> None:
        self._hidden = fields.tree_of(shaping.mask)

    def value(self, result: dict[str, Any]) -> Any:
        blocks, structured = result["content"], result["structuredContent"]
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        if result["isError"]:
            raise Failed(failure("ToolError", self._complaint(texts, structured), "yes"))
        if len(texts) < len(blocks):
            return self._content(blocks, structured)
        return self._plain(texts, structured)

    def _plain(self, texts: list[str], structured: Any) -> Any:
        """Beside structured content, text is a repeat of it, in which `mask` might not find its fields."""
        if structured is None or (structured == {} and texts):
            return self._read_all(texts)
        if not self._is_wrapper(structured, texts):
            return structured
        [value] = structured.values()
        return self._read(value) if isinstance(value, str) else value

    def _is_wrapper(self, structured: Any, texts: list[str]) -> bool:
        """Older revisions allow only objects, so servers put anything else under one key."""
        if (
            not isinstance(structured, dict)
            or len(structured) != 1
            or structured.keys() & self._hidden.keys()
        ):
            return False
        if "result" in structured:
            return [_parsed(text) for text in texts] != [structured]
        return texts == [*structured.values()]

    def _read_all(self, texts: list[str]) -> Any:
        values = [self._read(text) for text in texts]
        if len(values) <= 1:
            return values[0] if values else None
        return "\n".join(values) if all(isinstance(each, str) for each in values) else values

    def _read(self, text: str) -> Any:
        value = _parsed(text)
        # JSON inside prose cannot be masked field by field.
        return MASK if value is text and any(f'"{key}"' in text for key in self._hidden) else value

    def _masked(self, text: str) -> str:
        value = self._read(text)
        return value if isinstance(value, str) else self._masked_json(value)

    def _masked_json(self, value: Any) -> str:
        return msgspec.json.encode(fields.hidden(value, self._hidden)).decode()

    def _complaint(self, texts: list[str], structured: Any) -> str:
        if structured and (self._hidden or not texts):
            return self._masked_json(structured)
        return "\n".join(map(self._masked, texts)) or "The tool failed, and its server gave no reason."

    def _content(self, blocks: list[dict[str, Any]], structured: Any) -> dict[str, Any]:
        if self._hidden:
            blocks = [block for block in blocks if block["type"] != "text" or not structured]
            for holder in (block.get("resource", block) for block in blocks):
                if "text" in holder:
                    holder["text"] = self._masked(holder["text"])
        return {"content": blocks} | ({} if structured is None else {"structuredContent": structured})


def _parsed(text: str) -> Any:
    """Only objects and lists: "1.10" or "true" may well be meant as text."""
    if (stripped := text.lstrip("\ufeff \t\r\n")).startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(stripped)
    return text
