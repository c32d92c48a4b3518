"""An OpenAPI document as plain values, and what its `$ref`s point at. Nothing is ever fetched."""

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from reach_workers.catalog.json_text import json_fault
from reach_workers.errors import RegistryError
from reach_workers.registry.documents import Problems, plain, read_yaml
from reach_workers.registry.loading import regular_file
from reach_workers.results.encoding import repair_surrogates

Json = dict[str, Any]

_REMOTE = re.compile(r"[A-Za-z][\w+.-]*:|//")
_LONGEST_CHAIN = 50
_TEXTS = ("name", "operationId", "summary", "description", "pattern", "required", "tags")
_VALUES = ("enum", "const", "default", "example")


class UnusableOperation(Exception):
    """Why an operation cannot be imported."""


class ApiDocument:
    def __init__(self, path: Path, registry: Path) -> None:
        """Raises `RegistryError`. `$ref`s stay in the registry or, if it lies outside, in its folder."""
        self._path, self._registry = path, registry
        self._bounds = (registry if path.is_relative_to(registry) else path.parent).resolve()
        self.root = mapping(self._read(path))
        self._files: dict[Path, Any] = {path: self.root}
        self._targets: dict[str, Any] = {}

    def follow(self, value: Any) -> Json:
        """The object itself, or the one it refers to, with the keys beside the `$ref` on top."""
        found = mapping(value)
        for _ in range(_LONGEST_CHAIN):
            if "$ref" not in found:
                return found
            beside = {key: each for key, each in found.items() if key != "$ref"}
            found = mapping(self.target(str(found["$ref"]))) | beside
        raise UnusableOperation(f"the $ref {value['$ref']!r} leads in a circle")

    def target(self, reference: str) -> Any:
        if reference not in self._targets:
            file, _, pointer = reference.partition("#")
            self._targets[reference] = _at(self._file(file) if file else self.root, pointer, reference)
        return self._targets[reference]

    def _file(self, name: str) -> Any:
        if _REMOTE.match(name):
            raise UnusableOperation(
                f"{name!r} is not fetched; save it beside the document, and refer to that file"
            )
        path = Path(os.path.normpath(self._path.parent / unquote(name)))
        if path not in self._files:
            self._files[path] = self._neighbour(path, name)
        if isinstance(found := self._files[path], UnusableOperation):
            raise UnusableOperation(*found.args)
        return found

    def _neighbour(self, path: Path, name: str) -> Any:
        if not path.resolve().is_relative_to(self._bounds):
            return UnusableOperation(f"the $ref to {name!r} leaves the folder {self._bounds.name!r}")
        try:
            content = self._read(path)
        except RegistryError as error:
            return UnusableOperation(error.problems[0])
        _rebase(content, quote(os.path.relpath(path, self._path.parent)))
        return content

    def _read(self, path: Path) -> Any:
        file = os.path.relpath(path, self._registry) if path.is_relative_to(self._registry) else str(path)
        try:
            content = regular_file(path).read_bytes()
            if path.suffix.lower() == ".json":
                return json.loads(repair_surrogates(content), object_pairs_hook=_without_lost_operations)
            return _from_yaml(content, file)
        except json.JSONDecodeError as error:
            raise RegistryError([f"{file}:{error.lineno}: not valid JSON: {json_fault(error)}"]) from None
        except (OSError, ValueError, RecursionError) as error:
            reason = getattr(error, "strerror", None) or error
            raise RegistryError([f"{file}:1: cannot be read: {reason}"]) from None


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def is_set(value: Any) -> bool:
    """True, also as YAML 1.1 or a careless generator spells it."""
    return value is True or (isinstance(value, str) and value.lower() in ("true", "yes", "on"))


def prose(value: Any) -> str:
    return " ".join(value.split()) if isinstance(value, str) else ""


def sentences(first: str, second: str) -> str:
    stop = "." if first[-1:].isalnum() and second else ""
    return f"{first}{stop} {second}".strip()


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1].rstrip() + "…"


def _at(found: Any, pointer: str, reference: str) -> Any:
    steps = unquote(pointer).removeprefix("/").split("/") if pointer.strip("/") else []
    try:
        for step in steps:
            found = found[int(step) if type(found) is list else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise UnusableOperation(f"the $ref {reference!r} points at nothing") from None
    return found


def _rebase(content: Any, file: str) -> None:
    """Rewrites another file's `$ref`s as the main document would write them."""
    pending = [content]
    for value in pending:
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            if isinstance(reference := value.get("$ref"), str) and not _REMOTE.match(reference):
                start = file if reference.startswith("#") else file[: file.rfind("/") + 1]
                value["$ref"] = start + reference


def _without_lost_operations(pairs: list[tuple[str, Any]]) -> Json:
    """Elsewhere the last of a repeated key counts, as it does for every other reader of such documents."""
    found = dict(pairs)
    for key, value in pairs if len(found) < len(pairs) else ():
        if (key.startswith("/") or "responses" in mapping(value)) and value != found[key]:
            raise ValueError(f"the key {key!r} is repeated, and one of the two would be lost")
    return found


def _from_yaml(content: bytes, file: str) -> Any:
    """A document is not the operator's own text, so `${...}` in it does not read the environment."""
    documents = read_yaml(content, file, problems := Problems())
    if len(documents) > 1:
        problems.add(documents[1][1].problem("a second YAML document starts here; keep one to a file"))
    problems.raise_any()
    return _plain(documents[0][0]) if documents else None


def _plain(value: Any, as_typed: bool = False) -> Any:
    """`enum: [1.10, true]` holds texts where its schema is that of a string."""
    if isinstance(value, list):
        return [_plain(each, as_typed) for each in value]
    if not isinstance(value, dict):
        return str(value) if as_typed and value is not None else plain(value)
    of_string = value.get("type") == "string"
    return {key: _plain(each, key in _TEXTS or (of_string and key in _VALUES)) for key, each in value.items()}
