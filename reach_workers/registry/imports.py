"""Which files of the registry and the project each Python file imports, at any depth.

This decides whose approvals an edit voids, and which modules are kept as texts for the sandboxes. It reads
`import` statements and runs nothing. Where it cannot tell, it counts too many files rather than too few.
"""

# ruff: noqa: PTH112, PTH113, PTH118, PTH120 - every import asks about several paths, and pathlib is slower
import hashlib
import os
import site
import sys
import tokenize
from collections.abc import Collection, Iterator
from functools import cached_property
from importlib.util import find_spec
from os.path import dirname, join, realpath
from typing import NamedTuple

from reach_workers.catalog.definitions import Code
from reach_workers.registry.source import SourceFacts, facts_of
from reach_workers.sandbox.file_rules import within

_OWN_PACKAGE = "reach_workers"
_MOST_FOLDERS = 500  # that are searched for a module; a project folder may be someone's whole home folder
_MODULE_ENDINGS = (".py", "/__init__.py")


class SearchPath(NamedTuple):
    """What a sandbox has on `sys.path` before the project folder."""

    folders: tuple[str, ...]
    extended: bool  # the code adds to it, so a module may be in any folder


class ImportGraph:
    """Files are named by their absolute paths."""

    def __init__(self, code: Code, root: str, private: Collection[str] = ()) -> None:
        self._folder, self._root = code.folder, realpath(root)
        self._closed = set(map(realpath, [*private, *site.getsitepackages(), dirname(os.__file__)]))
        self._registry = {join(code.folder, name): text for name, text in code.files.items()}
        self.modules: dict[str, str] = {}  # the texts of those in the project, outside the registry
        self.watched: set[str] = set()  # their paths, and those where an import would find a new one
        self._direct: dict[tuple[str, SearchPath], set[str]] = {}
        self._installed: dict[str, list[str] | None] = {}
        self._digests: dict[str, tuple[str, str]] = {}
        for file in code.files:
            self.imported_by(file)

    def imported_by(self, *files: str) -> set[str]:
        """These files of the registry, and all that they import in a sandbox that loads them."""
        paths = [join(self._folder, file) for file in files]
        search = SearchPath((*dict.fromkeys([*map(dirname, paths), self._folder]),), extended=False)
        found = self._follow(paths, search)
        if any(self.facts(path).extends_path for path in found):
            return self._follow(paths, search._replace(extended=True))
        return found

    def text(self, path: str) -> str:
        return self._registry[path] if path in self._registry else self.modules[path]

    def facts(self, path: str) -> SourceFacts:
        return facts_of(self.text(path))

    def name(self, path: str) -> str:
        """From the registry folder, so that it is the same on every machine."""
        return os.path.relpath(path, self._folder if path in self._registry else realpath(self._folder))

    def digest(self, path: str) -> tuple[str, str]:
        """Its name, and a hash of that and its text. Hundreds of tools may import the same large package."""
        if path not in self._digests:
            name = self.name(path)
            self._digests[path] = (
                name,
                hashlib.sha256(os.fsencode(f"{name}\0") + self.text(path).encode()).hexdigest(),
            )
        return self._digests[path]

    def _follow(self, paths: list[str], search: SearchPath) -> set[str]:
        found, waiting = set(paths), list(paths)
        for path in waiting:
            if (path, search) not in self._direct:
                self._direct[path, search] = set(self._imports_of(path, search))
            waiting += self._direct[path, search] - found
            found |= self._direct[path, search]
        return found

    def _imports_of(self, path: str, search: SearchPath) -> Iterator[str]:
        facts, folder = self.facts(path), dirname(path)
        if path in self._registry:  # importing it runs the packages that it is in
            above = self._up_to_the_registry(folder)
            yield from filter(self._registry.__contains__, (join(each, "__init__.py") for each in above))
        for level, name in facts.imports:
            starts = (
                [os.path.normpath(join(folder, *[".."] * (level - 1)))]
                if level
                else self._starts(name, search)
            )
            yield from (found for start in starts for found in self._along(start, name))
        for package in facts.computed:
            yield from self._computed(package, path, search)

    def _starts(self, name: str, search: SearchPath) -> list[str]:
        """The folders in which the first part of a name may be found."""
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or top == _OWN_PACKAGE:
            return []
        if top not in self._installed:
            self._installed[top] = self._installed_in(top)
        if (installed := self._installed[top]) is None:
            # An image often installs a copy of the project, whose source then stands for it.
            is_copy = any(os.path.isfile(join(self._root, top) + end) for end in _MODULE_ENDINGS)
            return [self._root] if is_copy else []
        if search.extended:
            return [*installed, *self._all_folders]
        near = []
        for folder in search.folders:
            near.append(folder)
            if any(join(folder, top) + end in self._registry for end in _MODULE_ENDINGS):
                break
        return [*installed, *near, self._root]

    def _installed_in(self, top: str) -> list[str] | None:
        """The folders of an editable install within the project. None for a package from elsewhere."""
        try:
            spec = find_spec(top)
        except (ImportError, ValueError):
            return []
        places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
        own = [dirname(place) for place in map(realpath, filter(None, places)) if self._is_own(place)]
        return None if spec and spec.origin and not own else own

    def _along(self, folder: str, name: str) -> Iterator[str]:
        """The file of each part of a dotted name, since importing a module runs its packages too."""
        yield from self._found(join(folder, "__init__.py")) if not name or name == "*" else ()
        for part in filter(str.isidentifier, name.split(".")):
            folder = join(folder, part)
            yield from self._found(f"{folder}.py")
            yield from self._found(join(folder, "__init__.py"))
            if not os.path.isdir(folder):
                return

    def _computed(self, package: str, importer: str, search: SearchPath) -> Iterator[str]:
        """All that an import may mean whose name is known only as it runs."""
        folders = [dirname(importer)]
        if package:
            starts = self._starts(package, search)
            folders = [join(start, *package.split(".")) for start in starts]
            yield from (path for start in starts for path in self._along(start, package))
        else:
            yield from (path for path in self._registry if "/_" in path.removeprefix(self._folder))
        for top in folders:
            if package or not (top == self._root or importer in self._registry):
                for folder in _code_folders(top):
                    self.watched.add(folder)  # its stamp changes when a module is added
                    names = (name for name in os.listdir(folder) if name.endswith(".py"))  # noqa: PTH208
                    yield from (path for name in names for path in self._found(join(folder, name)))

    def _found(self, path: str) -> Iterator[str]:
        if path in self._registry:
            yield path
            return
        if within(path, [self._folder]) or not within(path, [self._root]):
            return
        self.watched.add(path)
        if os.path.isfile(path) and (real := realpath(path)).endswith(".py") and self._is_own(real):
            try:
                if real not in self.modules:
                    with tokenize.open(real) as source:
                        self.modules[real] = source.read()
            except (OSError, SyntaxError, UnicodeError):
                return  # the sandbox cannot import it either, and says why
            yield real

    def _is_own(self, real: str) -> bool:
        return within(real, [self._root]) and not within(real, self._closed)

    def _up_to_the_registry(self, folder: str) -> Iterator[str]:
        while within(folder, [self._folder]):
            yield folder
            folder = dirname(folder)

    @cached_property
    def _all_folders(self) -> set[str]:
        own = (each for path in self._registry for each in self._up_to_the_registry(dirname(path)))
        return {*own, *_code_folders(self._root)}


def _code_folders(top: str) -> list[str]:
    """The nearest first, and only those from which a sandbox may import."""
    folders = [top] if os.access(top, os.R_OK) and os.path.isdir(top) else []
    for folder in folders:
        if len(folders) >= _MOST_FOLDERS:
            break
        folders += sorted(
            entry.path
            for entry in os.scandir(folder)
            if entry.name.isidentifier()
            and entry.name not in ("node_modules", "__pycache__")
            and entry.is_dir(follow_symlinks=False)
            and os.access(entry.path, os.R_OK)
            and not os.path.isfile(join(entry.path, "pyvenv.cfg"))
        )
    return folders
