"""A document as passages that make sense alone, and are short enough for an embedding model."""

import re
import unicodedata
from collections.abc import Iterator

PASSAGE_CHARS = 900
_TRAIL_CHARS = 200
_HEADING = re.compile(r"(#{1,6})[ \t]+(\S.*)")
_FENCE = re.compile(r" {0,3}(```|~~~)")
_BREAKS = (("\n\n",), ("\n", ". ", "? ", "! ", "。", "？", "！"), (" ", "，"))  # the best first


def passages(document: str, markdown: bool) -> list[str]:
    """Each starts with the headings that it stands under."""
    lines = [line.rstrip() for line in unicodedata.normalize("NFC", document).splitlines()]
    found = []
    for trail, body in _sections(lines) if markdown else [("", lines)]:
        pieces = list(_pieces(re.sub(r"\n{3,}", "\n\n", "\n".join(body)).strip("\n")))
        found += [f"{trail}\n\n{piece}".strip() for piece in pieces or [""]]
    return [each for each in found if each]


def _sections(lines: list[str]) -> Iterator[tuple[str, list[str]]]:
    titles: dict[int, str] = {}
    body: list[str] = []
    fence = None
    for line in lines:
        if (mark := _FENCE.match(line)) and fence in (None, mark[1]):
            fence = None if fence else mark[1]
        if fence or len(line) > _TRAIL_CHARS or not (heading := _HEADING.fullmatch(line)):
            body.append(line)
            continue
        level = len(heading[1])
        # A heading with nothing under it is kept too, unless the next one carries it on.
        if any(body) or level <= max(titles, default=0):
            yield " > ".join(titles.values()), body
        titles, body = {above: title for above, title in titles.items() if above < level}, []
        titles[level] = heading[2]
    yield " > ".join(titles.values()), body


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = _end_of_piece(text, start)
        if piece := text[start:end].strip():
            yield piece
        start = end


def _end_of_piece(text: str, start: int) -> int:
    limit = start + PASSAGE_CHARS
    for marks in _BREAKS if limit < len(text) else ():
        if (place := max(text.rfind(mark, start + PASSAGE_CHARS // 4, limit) for mark in marks)) >= 0:
            return place + 1
    return limit
