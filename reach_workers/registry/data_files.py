"""The data beside Python tools: which of it belongs to someone else, and noticing that it has changed."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from reach_workers.catalog.definitions import Binding, SandboxSpec
from reach_workers.registry.tools import Part, is_helper, json_digest
from reach_workers.sandbox.file_rules import is_database, within


def reserved_by_upstreams(parts: Iterable[Part]) -> tuple[str, ...]:
    """Before any Python file has been imported, as that must not read these either."""
    specs = (spec for part in parts for spec in (part.probe, *(each.sandbox for each in part.bindings)))
    return _reserved(filter(None, specs))


def with_data_rules(parts: Mapping[str, list[Binding]]) -> dict[str, list[Binding]]:
    """Completes the sandboxes of Python tools, once it is known what each of them writes."""
    specs = [each.sandbox for part in parts.values() for each in part if each.sandbox.kind == "python"]
    if not (specs and specs[0].code):
        return dict(parts)
    reserved = _reserved(specs)
    stamp = json_digest(sorted(_stamps(Path(specs[0].code.folder), reserved)))

    def completed(binding: Binding) -> Binding:
        if binding.sandbox.kind != "python":
            return binding
        return replace(binding, sandbox=replace(binding.sandbox, reserved=reserved, data_stamp=stamp))

    return {name: list(map(completed, part)) for name, part in parts.items()}


def _reserved(specs: Iterable[SandboxSpec]) -> tuple[str, ...]:
    """What a tool may write, and the folder of a `files` upstream."""
    each_one = ((*spec.reserved, *spec.write, *(spec.read if spec.kind == "files" else ())) for spec in specs)
    return tuple(sorted({path for paths in each_one for path in paths}))


def _stamps(registry: Path, reserved: tuple[str, ...]) -> Iterator[tuple[bytes, int, int]]:
    """Not of the files that calls write, or each such call would restart every tool."""
    for folder, folders, names in os.walk(registry):
        folders[:] = [name for name in folders if name != "__pycache__" and not name.startswith(".")]
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            is_entries = path.suffix in (".yaml", ".yml") and not is_helper(str(path.relative_to(registry)))
            if is_entries or path.suffix == ".py" or within(str(path), reserved) or is_database(str(path)):
                continue
            with suppress(OSError):
                status = path.stat()
                yield bytes(path), status.st_ino, status.st_ctime_ns
