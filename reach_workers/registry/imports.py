"""Which files of the registry and the project each Python file imports, at any depth.

This decides whose approvals an edit voids, and which modules are kept as texts for the sandboxes. It reads
`import` statements and runs nothing. Where it cannot tell, it counts too many files rather than too few.
"""

# ruff: noqa: PTH112, PTH113, PTH118, PTH120 - every import asks about several paths, and pathlib is slower
import os
import site
import sys
import tokenize
from collections.abc import Collection, Iterator
from functools import cached_property
from importlib.util import find_spec
from os.path import dirname, join, realpath

from reach_workers.catalog.definitions import Code
from reach_workers.registry.source import Import, SourceFacts, facts_of
from reach_workers.sandbox.file_rules import within

_OWN_PACKAGE = "reach_workers"
_MOST_FOLDERS = 500  # that are searched for a module; a project folder may be someone's whole home folder


class ImportGraph:
    """Files are named by their absolute paths."""

    def __init__(self, code: Code, root: str, private: Collection[str] = ()) -> None:
        self._folder, self._root = code.folder, realpath(root)
        self._closed = set(map(realpath, [*private, *site.getsitepackages(), dirname(os.__file__)]))
        self._registry = {join(code.folder, name): text for name, text in code.files.items()}
        self.modules: dict[str, str] = {}  # the texts of those in the project, outside the registry
        self.watched: set[str] = set()  # their paths, and those where an import would find a new one
        self._direct: dict[str, set[str]] = {}
        self._installed: dict[str, list[str] | None] = {}
        self._extends_path = False
        self._follow_all()
        if any(self.facts(path).extends_path for path in self._direct):
            self._extends_path = True
            self._follow_all()

    def imported_by(self, *files: str) -> set[str]:
        """These files of the registry, and all that they import."""
        found = [join(self._folder, file) for file in files]
        seen = set(found)
        for path in found:
            found += (new := self._direct[path] - seen)
            seen |= new
        return seen

    def text(self, path: str) -> str:
        return self._registry[path] if path in self._registry else self.modules[path]

    def facts(self, path: str) -> SourceFacts:
        return facts_of(self.text(path))

    def name(self, path: str) -> str:
        """From the registry folder, so that it is the same on every machine."""
        return os.path.relpath(path, self._folder if path in self._registry else realpath(self._folder))

    def _follow_all(self) -> None:
        self._direct, waiting = {}, list(self._registry)
        while waiting:
            if (path := waiting.pop()) not in self._direct:
                self._direct[path] = set(self._imports_of(path))
                waiting += self._direct[path]

    def _imports_of(self, path: str) -> Iterator[str]:
        facts, folder = self.facts(path), dirname(path)
        if path in self._registry:  # importing it runs the packages that it is in
            above = self._up_to_the_registry(folder)
            yield from filter(self._registry.__contains__, (join(each, "__init__.py") for each in above))
        for each in facts.imports:
            for start in self._starts(each, folder):
                yield from self._along(start, each.name)
        for package in facts.computed:
            yield from self._computed(package, path)

    def _starts(self, wanted: Import, folder: str) -> list[str]:
        """The folders in which the first part of a name may be found."""
        if wanted.level:
            return [os.path.normpath(join(folder, *[".."] * (wanted.level - 1)))]
        top = wanted.name.partition(".")[0]
        if top in sys.stdlib_module_names or top == _OWN_PACKAGE:
            return []
        if top not in self._installed:
            self._installed[top] = self._installed_in(top)
        if (installed := self._installed[top]) is None:
            return []
        # A tool's own folder is on its path, also for the helper files that it imports.
        near = [each for each in self._registry_folders if folder.startswith(each) or each.startswith(folder)]
        return [*installed, *near, self._root, *(self._project_folders if self._extends_path else ())]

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

    def _computed(self, package: str, importer: str) -> Iterator[str]:
        """All that an import may mean whose name is known only as it runs."""
        folders = [dirname(importer)]
        if package:
            starts = self._starts(Import(0, package), dirname(importer))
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
    def _registry_folders(self) -> set[str]:
        return {each for path in self._registry for each in self._up_to_the_registry(dirname(path))}

    @cached_property
    def _project_folders(self) -> list[str]:
        return [*self._registry_folders, *_code_folders(self._root)]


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
