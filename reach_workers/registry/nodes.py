"""Values that remember where they were written, and the problems found in them."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from types import TracebackType
from typing import Any

from reach_workers.errors import RegistryError

_MOST_PROBLEMS = 200


@dataclass(slots=True)
class Node:
    value: Any  # a JSON scalar, a list of nodes, or a dict of them
    file: str
    line: int
    text: str | None = None  # a scalar as typed, for where `1.10` or `true` is meant as text
    quoted: bool = False
    expanded: bool = False  # it holds the value of an environment variable
    blamed: bool = False  # a problem with it is already noted, and any other would follow from that one

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def problem(self, message: str) -> RegistryError:
        return RegistryError([] if self.blamed else [f"{self.place}: {message}"])

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value


class Problems:
    """`with problems:` notes a `RegistryError` and carries on, so that one run reports them all."""

    def __init__(self) -> None:
        self._found: list[str] = []
        self._failed = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if isinstance(error, RegistryError):
            self.add(error)
        return isinstance(error, RegistryError)

    def add(self, error: RegistryError) -> None:
        self._found += error.problems
        self._failed = True

    def raise_any(self) -> None:
        if self._failed:
            raise RegistryError(self._found)

    def report(self) -> None:
        """As `raise_any`, for a reader: in the order of the files, each once, and not without end."""
        found = sorted(dict.fromkeys(self._found), key=_position)
        if len(found) > _MOST_PROBLEMS:
            found[_MOST_PROBLEMS:] = [f"... and {len(found) - _MOST_PROBLEMS:,} more problems"]
        if self._failed:
            raise RegistryError(found)


def _position(problem: str) -> tuple[str, int]:
    file, _, line = problem.partition(": ")[0].rpartition(":")
    return (file, int(line)) if line.isdigit() else (line, 0)


def near_miss(name: str, valid: Iterable[str], likeness: float = 0.8) -> str | None:
    return _closest(name[:80], tuple(valid), likeness)


def advice(name: str, valid: Iterable[str]) -> str:
    """What to write in place of `name`."""
    names = tuple(valid)
    if near := near_miss(name, names, 0.6):
        return f"did you mean {near!r}?"
    if not names:
        return "none is defined"
    listed = ", ".join(sorted(names)[:50])
    return f"the nearest is {near_miss(name, names, 0)!r}; the choices are {listed}"


@lru_cache(maxsize=1024)
def _closest(name: str, valid: tuple[str, ...], likeness: float) -> str | None:
    close = [each for each in valid if each.lower() == name.lower()]
    close = close or get_close_matches(name, valid, cutoff=likeness)
    # difflib rates two swapped letters as a worse slip than one letter too many.
    return min(close, key=lambda each: sorted(each) != sorted(name), default=None)
