"""What the upstreams that bring their own tools share: `include`, `exclude`, `overrides`, and naming."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import Any

from reach_workers.catalog.names import matches
from reach_workers.registry.fields import Fields, Reader, Readers, mapping, record, words
from reach_workers.registry.nodes import Problems, near_miss
from reach_workers.registry.parts import Project
from reach_workers.registry.tools import tool_readers

_LONGEST_NAME = 200
_SUFFIX = 9  # "_" and eight digits of a hash


def import_readers(project: Project, **more: Reader[Any]) -> Readers:
    """`more` are the keys, beyond those of any tool, that an override of this kind may have."""
    readers = {**tool_readers(project), **more}
    del readers["upstream"]
    return {"include": words, "exclude": words, "overrides": mapping(lambda node: record(node, readers))}


def tool_names(upstream: str, outside: Iterable[tuple[str, str]]) -> list[str]:
    """A valid and unique `<upstream>.<name>` for each pair of an outside name and what identifies its tool.

    Namesakes are told apart by their identities, not their order, so that a name never passes to another
    tool, with its grants, when the outside system adds or reorders some.
    """
    drafts = [(name, f"{upstream}.{_valid(name)}", identity) for name, identity in outside]
    wanted = Counter(draft for _, draft, _ in drafts)
    exact = Counter(f"{upstream}.{name}" for name, _, _ in drafts)

    def settled(name: str, draft: str, identity: str) -> str:
        alone = wanted[draft] == 1 or (draft == f"{upstream}.{name}" and exact[draft] == 1)
        if alone and len(draft) <= _LONGEST_NAME:
            return draft
        return f"{draft[: _LONGEST_NAME - _SUFFIX]}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}"

    return [settled(*each) for each in drafts]


def _valid(name: str) -> str:
    return "_".join(filter(None, re.split(r"[^\w.-]+", name))) or "tool"


class Selection:
    """One pass over an upstream's tools: call `choose` for each, then `unmatched`."""

    def __init__(self, upstream: str, fields: Fields) -> None:
        self._upstream, self._fields = upstream, fields
        self._overrides: dict[str, Fields] = fields.get("overrides", {})
        self._unused = {
            (key, glob): None for key in ("include", "exclude", "overrides") for glob in fields.get(key, ())
        }
        self._seen: list[str] = []

    def choose(self, name: str, *also: str, facets: tuple[str, ...] = ()) -> Fields | None:
        """The fields for `define_tool`, or None if the tool is left out.

        A glob may match `name`, with or without `<upstream>.`, or any of `also`, such as the outside name.
        `facets`, such as `tag:pets` or `GET /pets`, are only for globs that hold ':' or '/'.
        Where overrides overlap, an exact name beats a pattern, and otherwise the later one wins.
        """
        names = (name.removeprefix(f"{self._upstream}."), *also)
        labels = (name, *names, *facets)
        self._seen += labels
        included, excluded, overriding = (
            self._matching(key, name, names, facets) for key in ("include", "exclude", "overrides")
        )
        if excluded or ("include" in self._fields and not included):
            return None
        overrides = (self._overrides[glob] for glob in sorted(overriding, key=labels.__contains__))
        return reduce(or_, overrides, Fields(self._fields.node, {"upstream": self._upstream}, {}))

    def unmatched(self, *, remote: bool = False) -> list[str]:
        """Warnings, for `Part.warnings`, about the globs that matched nothing.

        A slip in `exclude` or `overrides` leaves the real tool unguarded, so a near miss raises
        `RegistryError`, unless the tools are `remote` and may have changed since the registry was written.
        """
        warnings, problems = [], Problems()
        spellings = {label.lower(): label for label in self._seen}
        for key, glob in self._unused:
            near = spellings.get(near_miss(glob.lower(), spellings, 0.85) or "")
            message = f"{glob!r} in `{key}` matches no tool of {self._upstream}"
            problem = self._fields.problem(key, message + (f"; did you mean {near!r}?" if near else ""))
            if near and key != "include" and not remote:
                problems.add(problem)
            warnings += problem.problems
        problems.raise_any()
        return warnings

    def _matching(self, key: str, whole: str, names: tuple[str, ...], facets: tuple[str, ...]) -> list[str]:
        found = []
        for glob in self._fields.get(key, ()):
            # Or `*list*` would match every tool of an upstream `mailinglist`, and `DELETE /lists` too.
            labels = [*names, whole] if glob.startswith((f"{self._upstream}.", "*.")) else [*names]
            labels += facets if ":" in glob or "/" in glob else ()
            if any(glob == each or matches((glob,), each) for each in labels):
                found.append(glob)
                self._unused.pop((key, glob), None)
        return found
