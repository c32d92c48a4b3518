"""Dotted paths such as `customer.phone`: keeping only the fields that they name, or hiding those."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import msgspec

from reach_workers.results.encoding import decode_json
from reach_workers.results.masking import MASK

Tree = dict[str, "Tree | None"]  # None: the path ends here

_NOTHING = object()
_SEPARATORS = re.compile(r"[\W_]+")
_KEY_IN_TEXT = re.compile(r'"([^"\\]{1,200})\\*(?=")')
_opens_json = re.compile(r"[\s\ufeff]*+[{\[]").match


@lru_cache(maxsize=1024)
def tree_of(paths: tuple[str, ...]) -> Tree:
    plain = [re.sub(r"\[\*?\]", "", path).strip(".") for path in paths]
    return _tree(plain)


def _tree(paths: Iterable[str]) -> Tree:
    rests: dict[str, list[str]] = {}
    for path in paths:
        head, _, rest = path.partition(".")
        rests.setdefault(head, []).append(rest)
        rests.setdefault(path, []).append("")  # a key may itself hold dots, as in `@odata.count`
    return {key: None if "" in each else _tree(each) for key, each in rests.items()}


def keep(value: Any, tree: Tree) -> Any:
    """Only the named fields, nested as they were. Raises ValueError for a value that has no fields."""
    kept = _kept(value, tree)
    if kept is _NOTHING:
        raise ValueError("it is not an object or a list of objects")
    return kept


def _kept(value: Any, tree: Tree) -> Any:
    if isinstance(value, dict):
        return {
            key: kept
            for key, below in tree.items()
            if key in value
            and (kept := value[key] if below is None else _kept(value[key], below)) is not _NOTHING
        }
    if isinstance(value, list):
        items = [kept for item in value if (kept := _kept(item, tree)) is not _NOTHING]
        return items if items or not value else _NOTHING
    return None if value is None else _NOTHING


def bare_name(name: str) -> str:
    """The name without case or separators: `apiKey`, `API-Key` and `api_key` all give `apikey`."""
    return _SEPARATORS.sub("", name).casefold() or name


def mentions(text: str, tree: Tree) -> bool:
    """Whether text that cannot be parsed has the name of one of the fields in quotes."""
    names = set(map(bare_name, tree))
    return bool(names) and any(bare_name(key) in names for key in _KEY_IN_TEXT.findall(text))


def hidden(value: Any, tree: Tree) -> Any:
    """Masks the named fields in place, however their names are cased or separated.

    A path may begin at any depth, so an upstream that adds a wrapper uncovers nothing.
    """
    return _FieldMasker().everywhere(value, tree) if tree else value


class _FieldMasker:
    def __init__(self) -> None:
        self._bare = cache(bare_name)  # rows repeat their keys

    def everywhere(self, value: Any, tree: Tree) -> Any:
        bare, names = self._bare, set(map(self._bare, tree))
        pending: list[Any] = [[value]]
        for node in pending:
            if type(node) is dict:
                if not names.isdisjoint(map(bare, node)):
                    self._at_top(node, tree)
                children: Iterable[tuple[Any, Any]] = node.items()
            else:
                children = enumerate(node)
            for key, child in children:
                kind = type(child)
                if kind is dict or kind is list:
                    pending.append(child)
                elif kind is str and '"' in child and _opens_json(child):  # without a quote, it has no key
                    node[key] = self._in_text(child, tree)
        return pending[0][0]

    def _at_top(self, value: Any, tree: Tree) -> None:
        if isinstance(value, list):
            for item in value:
                self._at_top(item, tree)
        elif isinstance(value, dict):
            for name, below in tree.items():
                wanted = self._bare(name)
                for key in (key for key in value if self._bare(key) == wanted):
                    if below is None:
                        value[key] = MASK
                    elif isinstance(value[key], str):
                        value[key] = self._in_text(value[key], below)
                    else:
                        self._at_top(value[key], below)

    def _in_text(self, text: str, tree: Tree) -> str:
        """MCP servers repeat their data as JSON text, and models send objects that way."""
        try:
            value = decode_json(text)
        except (ValueError, RecursionError):
            return MASK if mentions(text, tree) else text
        before = msgspec.json.encode(value)
        after = msgspec.json.encode(self.everywhere(value, tree))
        return text if after == before else after.decode()
