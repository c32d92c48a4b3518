"""Which files of a folder make up the registry."""

import os
import tokenize
from collections.abc import Iterator
from pathlib import Path

from reach_workers.catalog.definitions import Code
from reach_workers.errors import RegistryError
from reach_workers.registry.nodes import Problems
from reach_workers.registry.parts import is_helper

_MAX_FILE_BYTES = 64 << 20
_SKIPPED_FOLDERS = ("specs", "__pycache__")


def read_files(folder: Path, problems: Problems) -> tuple[dict[str, bytes], Code]:
    """The YAML files and the Python files, by their paths within the folder."""
    if not folder.is_dir():
        raise RegistryError([f"{folder}: there is no registry folder here; `reach init` writes one"])
    documents, sources = {}, {}
    for path in _walk(folder, (), problems):
        file = path.relative_to(folder).as_posix()
        try:
            if path.suffix == ".py":
                with tokenize.open(regular(path)) as source:
                    sources[file] = source.read()
            elif path.suffix.lower() in (".yaml", ".yml") and not is_helper(file):
                documents[file] = regular(path).read_bytes()
        except (OSError, SyntaxError, UnicodeError) as error:
            problems.add(_unreadable(file, error))
    return documents, Code(folder=str(folder), files=sources)


def _walk(folder: Path, above: tuple[str, ...], problems: Problems) -> Iterator[Path]:
    # Links are followed, as a mounted ConfigMap consists of them; `above` stops a loop.
    real = os.path.realpath(folder)
    try:
        paths = (
            []
            if real in above
            else sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        )
    except OSError as error:
        problems.add(_unreadable(str(folder), error))
        return
    for path in paths:
        if not path.is_dir():
            yield path
        elif path.name not in _SKIPPED_FOLDERS:
            yield from _walk(path, (*above, real), problems)


def regular(path: Path) -> Path:
    if path.stat().st_size > _MAX_FILE_BYTES or not path.is_file():
        raise OSError("it is not a regular file of at most 64 MiB")
    return path


def _unreadable(file: str, error: Exception) -> RegistryError:
    return RegistryError([f"{file}:1: cannot be read: {getattr(error, 'strerror', None) or error}"])
