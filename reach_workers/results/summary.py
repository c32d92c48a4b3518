"""A bounded view of a value that is too long to show: its structure, its counts, its first and last rows."""

from itertools import islice
from typing import Any

import msgspec

CALL_ID = "CALL_ID"  # stands in for the call's id where that is not known
ELLIPSIS = "…"
ROWS = 5  # shown of a long list
KEYS = 100  # looked at, from each end of a wide object

_MAX_DEPTH = 12
_LEAST_ROOM = 48  # with less, a shortened value says nothing


def json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else (text[: max(0, limit - 1)] + ELLIPSIS)[:limit]


def summarise(value: Any, max_chars: int, call_id: str = "") -> str:
    """What a model sees: the whole value if that fits, else a shortened one and a way to the rest."""
    whole = value if isinstance(value, str) else _whole(value, max_chars)
    if whole is not None and len(whole) <= max_chars:
        return whole
    note = _how_to_read(value, call_id or CALL_ID, max_chars)
    room = max_chars - len(note)
    return cut((_ends_of(value, room) if isinstance(value, str) else outline(value, room)) + note, max_chars)


def _how_to_read(value: Any, call_id: str, max_chars: int) -> str:
    read = f'reach.read_result(call_id="{call_id}"'
    full = f"\nThis is a shortened view. Read all of it with {read}, page=1)"
    if isinstance(value, list | dict) and value:
        full += f", or a part by adding a JMESPath, such as path={json_text(_example_path(value))}"
    for note in (f"{full}.", f"\nMore: {read})"):
        if len(note) + _LEAST_ROOM <= max_chars:
            return note
    return ""


def _example_path(value: list[Any] | dict[str, Any]) -> str:
    if isinstance(value, list):
        return "[0:10]"
    sizes = {
        key: len(each) for key, each in islice(value.items(), KEYS) if isinstance(each, list | dict | str)
    }
    keys = [key for key in sizes if key.isascii() and key.isidentifier() and len(key) <= 40]
    lists = [key for key in keys if isinstance(value[key], list)]
    if lists:
        return max(lists, key=sizes.__getitem__) + "[0:10]"
    return max(keys, key=sizes.__getitem__, default="keys(@)")


def outline(value: Any, room: int, depth: int = 0) -> str:
    """Valid JSON of at most `room` characters (and at least 3), in which every gap is marked."""
    if (whole := _whole(value, room)) is not None:
        return whole
    if isinstance(value, msgspec.Raw):
        value = msgspec.json.decode(value)
    if isinstance(value, str):
        text = _short_string(value, room)
    elif isinstance(value, list | dict):
        text = _short_container(value, room, depth)
    else:
        text = ""
    return text if 0 < len(text) <= room else json_text(ELLIPSIS)


def without_unseen(value: Any, room: int) -> Any:
    """The value with zeros for the rows that its outline cannot show, which then need no masking."""
    if isinstance(value, dict):
        return {key: without_unseen(each, room) for key, each in value.items()}
    if isinstance(value, list) and 2 * len(value) > room:  # even as zeros, it does not fit
        return value[:ROWS] + [0] * (len(value) - 2 * ROWS) + value[-ROWS:]
    return value


def _whole(value: Any, room: int) -> str | None:
    """The value's JSON if it fits, found without reading more than `room` of a large value."""
    pending, least = [value], 0
    for each in pending:
        least += len(each) if isinstance(each, str | list | dict) else 0
        least += len(each) // 4 if isinstance(each, msgspec.Raw) else 0  # bytes, up to four a character
        if least > room:
            return None
        if isinstance(each, list | dict):
            pending += each
        if isinstance(each, dict):
            pending += each.values()
    text = json_text(value)
    return text if len(text) <= room else None


def _ends_of(text: str, room: int) -> str:
    gap = f"{ELLIPSIS}({len(text)} characters in all){ELLIPSIS}"
    shown = max(0, min(room, len(text)) - len(gap))
    return text[: shown - shown // 4] + gap + text[len(text) - shown // 4 :]


def _short_string(text: str, room: int) -> str:
    chars = room - 2
    while len(short := json_text(_ends_of(text, chars))) > room and chars > 0:
        chars = min(chars - 1, chars * room // len(short))  # escapes made it longer
    return short


def _short_container(value: list[Any] | dict[str, Any], room: int, depth: int) -> str:
    """An object keeps all its keys if it can. Otherwise, as for a list, a few from each end stand for all."""
    count = len(value)
    counts = [*range(min(count, ROWS), 0, -1)]
    if isinstance(value, dict):
        counts = [each for each in (count, 80, 40, 20, 10) if ROWS < each <= min(count, room // 6)] + counts
    for shown in counts if depth < _MAX_DEPTH else ():
        if text := _showing(value, shown, room, depth):
            return text
    return _showing(value, 0, room, depth) or ""


def _showing(value: list[Any] | dict[str, Any], shown: int, room: int, depth: int) -> str | None:
    last = shown // 2
    first = shown - last
    if isinstance(value, dict):
        keys = [*islice(value, first), *reversed([*islice(reversed(value), last)])]
        labels, values = [json_text(cut(key, 200)) + ":" for key in keys], [value[key] for key in keys]
        brackets, gap = "{}", f'"{ELLIPSIS}":"{len(value)} keys, showing {shown}"'
    else:
        labels, values = [""] * shown, value[:first] + value[len(value) - last :]
        brackets, gap = "[]", f'"{ELLIPSIS} {len(value)} items, showing {shown} {ELLIPSIS}"'
    gaps = [gap] if shown < len(value) else []
    texts = _share(values, room - 1 - sum(len(each) + 1 for each in labels + gaps), depth)
    if texts is None:
        return None
    parts = [label + text for label, text in zip(labels, texts, strict=True)]
    return brackets[0] + ",".join(parts[:first] + gaps + parts[first:]) + brackets[1]


def _share(values: list[Any], room: int, depth: int) -> list[str] | None:
    """Short values stay whole, and the long ones split what is left. None if that is too little."""
    if room < 0:
        return None
    wholes = [_whole(value, room) for value in values]
    sizes = [room + 1 if whole is None else len(whole) for whole in wholes]
    if sum(min(size, _LEAST_ROOM) for size in sizes) > room:
        return None
    texts = [""] * len(values)
    for done, index in enumerate(sorted(range(len(values)), key=sizes.__getitem__)):
        share = max(room // (len(values) - done), min(sizes[index], _LEAST_ROOM))
        texts[index] = outline(values[index], share, depth + 1)
        room -= len(texts[index])
    return texts
