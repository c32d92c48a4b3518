"""Importing the registry's Python files inside a sandbox.

They are imported from the texts that passed the registry's checks, not from disk, so a half-saved edit breaks
nothing. To the code itself it looks like an ordinary import from the registry folder. The same goes for the
modules that they import from the project folder, so that a call runs the code that was approved.
"""

import linecache
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from os.path import realpath
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from reach_workers.catalog.definitions import Code
from reach_workers.errors import ConfigError

# Tool files live in this package, so that one called `email.py` does not replace the standard module.
_PACKAGE = "reach_registry"


class RegistryModules(Loader):
    """Loads tool files on request, and serves their own `import` statements through a path hook."""

    def __init__(self, code: Code, root: str) -> None:
        self._folder = Path(code.folder)
        self._texts = {self._folder / name: text.removeprefix("\ufeff") for name, text in code.files.items()}
        self._folders = {each for file in self._texts for each in file.parents} - set(self._folder.parents)
        self._loaded: dict[Path, ModuleType] = {}
        sys.path_hooks.insert(0, self._finder_for)
        for folder in self._folders:
            sys.path_importer_cache.pop(str(folder), None)
        # Last, so that the standard library and installed packages keep their names.
        sys.path += [code.folder, root]
        if code.modules:
            sys.meta_path.insert(0, _ProjectFinder(code.modules))

    def load(self, file: str) -> ModuleType:
        path = self._folder / file
        if path not in self._texts:
            raise ConfigError(f"There is no file {file} in the registry.")
        if str(path.parent) not in sys.path:
            sys.path.insert(sys.path.index(str(self._folder)), str(path.parent))
        return self._load(path)

    def function(self, file: str, name: str) -> Callable[..., Any]:
        found: Callable[..., Any] | None = getattr(self.load(file), name, None)
        if not callable(found):
            raise ConfigError(f"{file}:1: There is no function called {name}.")
        return found

    def file_of(self, module_name: str) -> str | None:
        path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
        return path.relative_to(self._folder).as_posix() if path in self._texts else None

    def spec_for(self, name: str, stem: Path) -> ModuleSpec | None:
        package, file = stem / "__init__.py", stem.with_name(f"{stem.name}.py")
        if package in self._texts or file in self._texts:
            return self._spec(name, package if package in self._texts else file)
        return self._spec(name, stem) if stem in self._folders else None

    def exec_module(self, module: ModuleType) -> None:
        file = str(module.__file__)
        exec(_compiled(self._texts[Path(file)], file), vars(module))

    def _load(self, path: Path) -> ModuleType:
        parts = path.relative_to(self._folder).parts
        name = ".".join([_PACKAGE, *(part.removesuffix(".py").replace(".", "_") for part in parts)])
        if path != self._folder:
            self._load(path.parent)
        if path not in self._loaded:
            source = path / "__init__.py" if path / "__init__.py" in self._texts else path
            module = sys.modules.get(name)
            if module is None or getattr(module, "__file__", None) != str(source):
                module = sys.modules[name] = module_from_spec(self._spec(name, source))
                if source in self._texts:
                    self.exec_module(module)
            self._loaded[path] = module
        return self._loaded[path]

    def _spec(self, name: str, path: Path) -> ModuleSpec:
        if path not in self._texts:
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = [str(path)]
            return spec
        spec = ModuleSpec(name, self, origin=str(path))
        spec.has_location = True
        if path.name == "__init__.py":
            spec.submodule_search_locations = [str(path.parent)]
        return spec

    def _finder_for(self, entry: str) -> "_FolderFinder":
        if Path(entry) not in self._folders:
            raise ImportError(entry)
        return _FolderFinder(self, Path(entry))


class _FolderFinder:
    def __init__(self, modules: RegistryModules, folder: Path) -> None:
        self._modules = modules
        self._folder = folder

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        return self._modules.spec_for(fullname, self._folder / fullname.rpartition(".")[2])


class _ProjectFinder:
    """Lets Python find a module as usual, and then loads it from its text if the registry has that."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        )
        spec = next(filter(None, (each.find_spec(fullname, path, target) for each in others)), None)
        if spec and spec.origin and (text := self._texts.get(realpath(spec.origin))) is not None:
            spec.loader = _TextLoader(fullname, spec.origin, text)
        return spec


class _TextLoader(SourceFileLoader):
    """A loader of files in all else, so that `importlib.resources` finds a package's data."""

    def __init__(self, name: str, path: str, text: str) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, fullname: str) -> CodeType:
        return _compiled(self._text, self.path)


def _compiled(text: str, file: str) -> CodeType:
    # With no modification time, the entry is never replaced by what is on disk.
    linecache.cache[file] = (len(text), None, [f"{line}\n" for line in text.split("\n")], file)
    return compile(text, file, "exec", dont_inherit=True)
