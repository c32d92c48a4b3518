"""From validated entries to tools: what every connector uses to build its part of a registry."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import Binding, Code, Operation, SandboxSpec, Shaping, Tool
from reach_workers.catalog.names import matches
from reach_workers.registry.documents import Place, Problems, advice, near_miss
from reach_workers.registry.fields import Entry, read_entry
from reach_workers.registry.imports import ImportGraph
from reach_workers.registry.input_schema import no_arguments
from reach_workers.registry.models import EntryContext, ImportingUpstream, ToolFields, UpstreamEntry
from reach_workers.registry.servers import SandboxFields

E = TypeVar("E", bound=Entry)
Overrides = TypeVar("Overrides", bound=ToolFields)

SECRET_VARIABLE = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|API_?KEY)$", re.IGNORECASE)

_SECRET_PLACE = re.compile(r"auth(?!or$)|token|secret|passw|cookie|session|sig(nature)?$|key$", re.IGNORECASE)
# Masking a shorter value, such as a project's key, would damage every result that holds the word.
_SHORTEST_MASKED = 6
_LONGEST_NAME = 200


class Part:
    """The tools of one file or upstream, which are loaded and published together.

    If only a sandbox can tell which tools there are, a subclass sets `probe`. The worker then starts that
    sandbox, and passes its description to `resolve`.
    """

    probe: SandboxSpec | None = None
    remote = False  # an outside system gives the description, so a failed probe does not fail the registry
    foreign_code = False  # its tools run code that is not ours, although no probe has shown that
    refresh_seconds: float | None = None  # how often to ask a remote part again, if not by the usual rule
    renamed: Sequence[str] = ()  # tools of a remote part whose names do not start with the upstream's
    expected_names: Sequence[str] = ()  # of a Python file's tools, as far as its text tells before the probe

    def __init__(self) -> None:
        self.bindings: list[Binding] = []
        self.places: dict[str, Place] = {}  # by tool name
        self.entries: dict[str, ToolFields] = {}  # by tool name: what its author wrote
        self.warnings: list[str] = []  # for `reach check`, such as a tool that could not be imported

    def add(self, binding: Binding, entry: ToolFields, place: Place | None = None) -> None:
        name, place = binding.operation.tool.name, place or entry.source.place
        if name in self.places:
            raise place.problem(f"the tool {name!r} is also defined at {self.places[name]}")
        self.bindings.append(binding)
        self.places[name], self.entries[name] = place, entry

    def resolve(self, described: Any = None) -> list[Binding]:
        """Raises `RegistryError`."""
        return list(self.bindings)

    def program_files(self, root: Path) -> Iterable[str | Path]:
        """Files outside the registry whose change may change the tools of a remote part."""
        return ()


@dataclass
class Project:
    """What any entry of the registry may refer to."""

    env: Mapping[str, str]
    code: Code
    upstream_names: tuple[str, ...] = ()  # faulty ones too, so that their tools are not blamed as well
    upstreams: dict[str, UpstreamEntry] = field(default_factory=dict)  # the valid ones
    variables: dict[str, Place] = field(default_factory=dict)  # those that `${...}` has read
    imports: ImportGraph = field(init=False)

    def follow_imports(self, root: Path, private: Collection[str]) -> None:
        """Adds to `code` the modules that it imports from the project folder."""
        self.imports = ImportGraph(self.code, str(root), private)
        self.code = replace(self.code, modules=self.imports.modules)

    def code_for(self, *files: str) -> Code:
        """With just the project's modules that these files import, so that an edit restarts no other tool."""
        imported = self.imports.imported_by(*files) & self.code.modules.keys()
        return replace(self.code, modules={path: self.code.modules[path] for path in imported})

    def read(self, model: type[E], value: Any, place: Place) -> E:
        """Raises `RegistryError`."""
        return read_entry(model, value, place, EntryContext(self, place.file))

    def absolute(self, path: str) -> str:
        """Relative paths start beside the registry folder."""
        return os.path.normpath(Path(self.code.folder).parent / Path(os.path.expanduser(path)))  # noqa: PTH111

    def resources(self, entry: SandboxFields) -> dict[str, Any]:
        """The fields of a `SandboxSpec` about files and memory."""
        stated, home = entry.stated_paths or {}, self.absolute("~")
        paths = {key: tuple(map(self.absolute, each)) for key, each in stated.items()}
        # A relative path is the project's, even if the project lies in the home folder.
        outside = [Path(self.absolute(path)) for each in stated.values() for path in each if path[:1] in "~/"]
        in_home = tuple(str(path.relative_to(home)) for path in outside if path.is_relative_to(home))
        folders = {"base": self.absolute("."), "home": home, "in_home": in_home}
        return paths | folders | entry.stated("memory_mb")

    def code_digest(self, *files: str) -> list[str]:
        """Covers these Python files and all helper files."""
        return [self._file_digests[file] for file in files] + [self._helpers_digest] if files else []

    def code_revision(self, *files: str) -> list[str]:
        """Covers these Python files and all that they import. With no import or helper, it is the digest."""
        if not files:
            return []
        digests = dict(map(self.imports.digest, self.imports.imported_by(*files)))
        others = (digests[name] for name in sorted(digests.keys() - set(files)))
        return [*(self._file_digests[file] for file in files), _sha256("".join(others))]

    @cached_property
    def _file_digests(self) -> dict[str, str]:
        return {file: _sha256(f"{file}\0{source}") for file, source in self.code.files.items()}

    @cached_property
    def _helpers_digest(self) -> str:
        return _sha256("".join(each for file, each in sorted(self._file_digests.items()) if is_helper(file)))


def is_helper(file: str) -> bool:
    return file.startswith("_") or "/_" in file


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def json_digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()


def define_tool(entry: ToolFields, **defaults: Any) -> tuple[Tool, Shaping]:
    """`defaults` are the `Tool` fields that the connector implies, such as the level of an HTTP method."""
    values = defaults | entry.stated(*Tool.__struct_fields__)
    values.setdefault("writes", defaults.get("level", "L1") != "L1")
    values.setdefault("scope", values["name"])
    values.setdefault("idempotent", values.setdefault("level", "L2") == "L1")
    schema = values.get("input_schema") or no_arguments()
    if entry.bind or entry.sensitive:
        _check_argument_names(entry, schema)
    _check_targets(entry, schema)
    if entry.follows_links:
        _check_follows_links(entry, values["level"])
    values["input_schema"] = without_arguments(schema, entry.bind) if entry.bind else schema
    return Tool(limits=entry.limits(concurrency=10), **values), entry.build(Shaping, **entry.summary)


def _check_argument_names(entry: ToolFields, schema: schemas.Schema) -> None:
    """A slip in `bind` or `sensitive` would leave the real argument unprotected, with nothing to show it."""
    named, bound = schemas.properties(schema).keys(), entry.bind.keys()
    for name in bound - named:
        if near := near_miss(name, named - bound, 0.9):
            raise entry.problem(
                "bind", f"`bind` names {name!r}, which is no argument; did you mean {near!r}?"
            )
    for name in entry.sensitive:
        if {name, schemas.first_step(name)}.isdisjoint(named | bound) and schemas.is_closed(schema):
            message = f"`sensitive` names {name!r}, which is no argument; {advice(name, named)}"
            raise entry.problem("sensitive", message)


def _check_targets(entry: ToolFields, schema: schemas.Schema) -> None:
    """A slip in `targets` would leave the real argument unchecked."""
    for key in entry.stated("targets_from", "fallback_targets", "known_targets"):
        if not entry.stated("targets"):
            raise entry.problem(key, f"`{key}` needs `targets`")
    for key, paths in entry.stated("targets", "fallback_targets").items():
        named = schemas.properties(schema).keys() | entry.bind.keys()
        for path in paths:
            first = schemas.first_step(path)
            if named.isdisjoint((path, first)) and (
                schemas.is_closed(schema) or near_miss(first, named, 0.8)
            ):
                message = f"`{key}` names {path!r}, which is no argument; {advice(first, named)}"
                raise entry.problem(key, message)


def _check_follows_links(entry: ToolFields, level: str) -> None:
    if level != "L1":
        fault = f"is only for a read, and this tool is {level}: a stranger could choose where it writes"
    elif not entry.targets:
        fault = "needs `targets` that name the argument with the link"
    elif entry.targets_from == "request":
        fault = "contradicts `targets_from: request`; keep one"
    else:
        return
    raise entry.problem("follows_links", f"`follows_links` {fault}")


def without_arguments(schema: schemas.Schema, names: Mapping[str, str]) -> schemas.Schema:
    schema = deepcopy(schema)
    for layer in schemas.layers(schema):
        if "properties" in layer:
            layer["properties"] = {key: each for key, each in layer["properties"].items() if key not in names}
        if still_required := [name for name in layer.pop("required", ()) if name not in names]:
            layer["required"] = still_required
    return schema


def make_binding(
    operation: Operation, sandbox: SandboxSpec, project: Project, *also: Any, files: Sequence[str] = ()
) -> Binding:
    """Gives the tool its version, to which approvals are tied.

    `files` are its own Python files, and `also` is whatever else decides what a call does. Neither may hold
    an absolute path or anything that belongs to a neighbouring tool.
    """
    if function := operation.shaping.summary_function:
        files = [*files, function.partition(":")[0]]
    # These fields stay out of the digest, so that approvals which predate them still hold.
    unhashed = dict.fromkeys(("upstream_defaults", "writes", "null_clears"), False)
    tool = replace(operation.tool, share=None, auto_approve_from=None, **unhashed)
    hashed = replace(operation, tool=replace(tool, needs_ids=(), supplies_ids=()))
    facts = (hashed, sandbox.kind, sandbox.config, sandbox.secrets)
    tool = replace(
        operation.tool, digest=json_digest((*facts, code := project.code_digest(*files), also))[:16]
    )
    if (imported := project.code_revision(*files)) != code:
        tool = replace(tool, revision=json_digest((*facts, imported, also))[:16])
    return Binding(
        operation=replace(operation, tool=tool), sandbox=with_masks(sandbox, project, operation.config)
    )


def with_masks(sandbox: SandboxSpec, project: Project, *configs: dict[str, Any]) -> SandboxSpec:
    """Masks the credentials that `${VARIABLE}` has put into a header or a URL, as an upstream may echo them.

    The name of the variable, header or parameter tells a credential from a setting such as a region.
    """
    # A copy of the names, since other threads add to them as they read Python files.
    values = {name: project.env.get(name, "").strip() for name in list(project.variables)}
    found = {
        value
        for name, value in values.items()
        if len(value) >= _SHORTEST_MASKED
        for place, sent in _sent([sandbox.config, *configs])
        if value in sent and (SECRET_VARIABLE.search(name) or _SECRET_PLACE.search(place))
    }
    return replace(sandbox, masked=tuple(sorted(found.union(sandbox.masked)))) if found else sandbox


def _sent(configs: Iterable[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Each header, URL and parameter of a query, with its name."""
    for config in configs:
        yield from _sent([config["server"]] if "server" in config else [])
        yield from config.get("headers", {}).items()
        for url in filter(None, map(config.get, ("url", "base_url"))):
            yield "", url
            yield from (pair.partition("=")[::2] for pair in url.partition("?")[2].split("&"))


def tool_names(upstream: str, outside: Iterable[tuple[str, str]]) -> list[str]:
    """A valid and unique `<upstream>.<name>` for each pair of an outside name and what identifies its tool.

    Namesakes are told apart by their identities, not their order, so that a name never passes to another
    tool, with its grants, when the outside system adds or reorders some.
    """

    def valid(name: str) -> str:
        return "_".join(filter(None, re.split(r"[^\w.-]+", name))) or "tool"

    drafts = [(name, f"{upstream}.{valid(name)}", identity) for name, identity in outside]
    wanted = Counter(draft for _, draft, _ in drafts)
    exact = Counter(f"{upstream}.{name}" for name, _, _ in drafts)

    def settled(name: str, draft: str, identity: str) -> str:
        alone = wanted[draft] == 1 or (draft == f"{upstream}.{name}" and exact[draft] == 1)
        if alone and len(draft) <= _LONGEST_NAME:
            return draft
        suffix = f"_{_sha256(identity)[:8]}"
        return draft[: _LONGEST_NAME - len(suffix)] + suffix

    return [settled(*each) for each in drafts]


class ImportFilter(Generic[Overrides]):
    """Applies an upstream's `include`, `exclude` and `overrides`: `choose` each tool, then `unmatched`."""

    def __init__(self, upstream: str, entry: ImportingUpstream, model: type[Overrides]) -> None:
        self._upstream, self._entry = upstream, entry
        self._no_overrides = model.empty(entry.source.place)
        self._globs = entry.stated("include", "exclude", "overrides")
        self._unused = {(key, glob): None for key, globs in self._globs.items() for glob in globs}
        self._seen: list[str] = []

    def choose(self, name: str, *also: str, facets: tuple[str, ...] = ()) -> Overrides | None:
        """The tool's overrides, or None if it is left out.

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
        if excluded or ("include" in self._globs and not included):
            return None
        chosen = self._no_overrides
        for glob in sorted(overriding, key=labels.__contains__):
            overrides = self._globs["overrides"][glob]
            chosen = overrides if chosen is self._no_overrides else chosen.merged(overrides)
        return chosen

    def unmatched(self, *, remote: bool = False) -> list[str]:
        """Warnings about the globs that matched nothing.

        A slip in `exclude` or `overrides` leaves the real tool unguarded, so a near miss raises
        `RegistryError`, unless the tools are `remote` and may have changed since the registry was written.
        """
        warnings, problems = [], Problems()
        spellings = {label.lower(): label for label in self._seen}
        for key, glob in self._unused:
            near = spellings.get(near_miss(glob.lower(), spellings, 0.85) or "")
            message = f"{glob!r} in `{key}` matches no tool of {self._upstream}"
            problem = self._entry.problem(key, message + (f"; did you mean {near!r}?" if near else ""))
            if near and key != "include" and not remote:
                problems.add(problem)
            warnings += problem.problems
        problems.raise_any()
        return warnings

    def _matching(self, key: str, whole: str, names: tuple[str, ...], facets: tuple[str, ...]) -> list[str]:
        found = []
        for glob in self._globs.get(key, ()):
            # Or `*list*` would match every tool of an upstream `mailinglist`, and `DELETE /lists` too.
            labels = [*names, whole] if glob.startswith((f"{self._upstream}.", "*.")) else [*names]
            labels += facets if ":" in glob or "/" in glob else ()
            if any(glob == each or matches((glob,), each) for each in labels):
                found.append(glob)
                self._unused.pop((key, glob), None)
        return found
