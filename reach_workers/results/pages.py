"""A stored result in pages that each fit a model's bound, for the built-in tool `reach.read_result`."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate, islice
from typing import Any

import jmespath
import msgspec
from jmespath.visitor import TreeInterpreter

from reach_workers.calls import MAX_RESULT_BYTES
from reach_workers.errors import ToolError
from reach_workers.results import content
from reach_workers.results.encoding import collector_paused, encode
from reach_workers.results.summary import cut, json_text, outline

MAX_PATH_CHARS = 1000

# The number of pages, and a function from a page's index to its part of the value.
Pages = tuple[int, Callable[[int], Any]]

_LONGEST_ESCAPE = len("\\u0000")
_encode = msgspec.json.Encoder().encode
_encode_lines = msgspec.json.Encoder().encode_lines


def read_page(data: bytes, path: str | None, page: int, max_chars: int) -> dict[str, Any]:
    """One page of the JSON `data`, or of the part that the JMESPath `path` selects.

    The pages' `data` add up to the original: lists and strings joined, objects merged. Where one item
    alone is too long for a page, they hold `json_text` instead, whose pieces join into the JSON.
    """
    with collector_paused():
        return _read_page(data, path, page, max_chars)


def _read_page(data: bytes, path: str | None, page: int, max_chars: int) -> dict[str, Any]:
    value = msgspec.json.decode(data)
    if content.may_hold_blobs(data):
        value = content.described(value)
    if path and path.strip():
        value = _selected(value, path)
    key, (count, part) = _paged(value, max_chars)
    if not 1 <= page <= count:
        raise ToolError(f"There is no page {page}: the pages of this selection are 1 to {count}.")
    return {"page": page, "pages": count, key: part(page - 1)}


def _selected(value: Any, path: str) -> Any:
    advice = 'Use JMESPath, such as rows[0:10], rows[].name or "a key with spaces".'
    if len(path) > MAX_PATH_CHARS:
        raise ToolError(f"The path is longer than {MAX_PATH_CHARS} characters. {advice}")
    try:
        selected = msgspec.json.decode(_metered_search(value, path))
    except ValueError as error:
        raise ToolError(f"The path cannot be used: {cut(str(error), 200)}\n{advice}") from None
    if selected is None:
        shape = outline(list(value) if isinstance(value, dict) else value, 300)
        has = "Its keys are" if isinstance(value, dict) else "It is"
        raise ToolError(f"The path selects null or nothing in the result. {has} {shape}.")
    return selected


def _paged(value: Any, max_chars: int) -> tuple[str, Pages]:
    text = json_text(value)
    if len(text) <= max_chars - _overhead("data", 1):
        return "data", (1, lambda _: value)
    room = max_chars - _overhead("data", len(text))
    if isinstance(value, str):
        return "data", _of_text(text[1:-1], room - 2)
    if isinstance(value, list | dict) and (pages := _of_items(value, room)):
        return "data", pages
    return "json_text", _of_text(json_text(text)[1:-1], max_chars - _overhead("json_text", len(text) * 2) - 2)


def _overhead(key: str, most_pages: int) -> int:
    return len(json_text({"page": most_pages, "pages": most_pages, key: 0})) - 1


def _of_items(value: list[Any] | dict[str, Any], room: int) -> Pages | None:
    # Each item is followed by a comma or the closing bracket. The brackets around a pair count for that.
    if isinstance(value, list):
        # JSON holds no raw line break, and one call for all the items is several times quicker.
        sizes = [len(line) + 1 for line in _encode_lines(value).decode().split("\n")[:-1]]
    else:
        sizes = [len(_encode(pair).decode()) - 1 for pair in value.items()]
    if not sizes or max(sizes) >= room:
        return None
    ends, starts = [0, *accumulate(sizes)], [0]
    while starts[-1] < len(sizes):
        starts.append(bisect_right(ends, ends[starts[-1]] + room - 1) - 1)

    def part(index: int) -> Any:
        start, end = starts[index : index + 2]
        return value[start:end] if isinstance(value, list) else dict(islice(value.items(), start, end))

    return len(starts) - 1, part


def _of_text(escaped: str, room: int) -> Pages:
    """Takes the inside of a JSON string, since that is the length that counts."""
    if room < _LONGEST_ESCAPE:
        raise ToolError("This tool's max_chars is too small to hold a page.")
    # With the escaped backslashes blanked, each remaining backslash begins an escape.
    plain = escaped.replace("\\\\", "\\_")
    starts = [0]
    while starts[-1] < len(plain):
        end = starts[-1] + room
        last = plain.rfind("\\", end - _LONGEST_ESCAPE + 1, end)
        splits_escape = last >= 0 and last + (_LONGEST_ESCAPE if plain[last + 1] == "u" else 2) > end
        starts.append(last if splits_escape else end)
    return len(starts) - 1, lambda index: msgspec.json.decode(
        f'"{escaped[starts[index] : starts[index + 1]]}"'
    )


# Work is counted in characters produced, and one step of the interpreter counts as this many.
_STEP = 32
_BUDGET = 4 * MAX_RESULT_BYTES


def _metered_search(value: Any, path: str) -> bytes:
    """As JSON. Raises ValueError for a path that is not valid, does not fit the value, or costs too much."""
    try:
        return encode(_Metered().visit(jmespath.compile(path).parsed, value))
    except (TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(str(error)) from None


class _Metered(TreeInterpreter):
    """JMESPath with a budget, since a model wrote the path and it may ask for any amount of work."""

    _left = _BUDGET

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        kind = node["type"]
        if kind == "function_expression" and node["value"] == "join":
            raise ValueError("join() is not available.")  # one call can square the size of its input
        self._spend(_STEP)
        result = super().visit(node, *args, **kwargs)
        # Only these make more than they were given: `[@, @] | [@, @] | ...` doubles at each step.
        if kind in ("multi_select_list", "multi_select_dict", "literal") or (
            kind == "function_expression" and isinstance(result, str)
        ):
            self._spend_on(result)
        return result

    def _spend_on(self, value: Any) -> None:
        pending = [value]
        while pending:
            each = pending.pop()
            self._spend(8 + (len(each) if isinstance(each, str) else 0))
            if isinstance(each, list | dict):
                pending += each
            if isinstance(each, dict):
                pending += each.values()

    def _spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise ValueError("It asks for too much work. Select a slice first.")
