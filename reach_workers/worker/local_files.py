"""Files under `reach run`: a path stands for a handle in the arguments, and a result's files are saved."""

import tempfile
from pathlib import Path
from typing import Any

import msgspec

from reach_workers.admission.coercion import Subschema
from reach_workers.calls import Call
from reach_workers.catalog.definitions import Tool
from reach_workers.client.files import save
from reach_workers.errors import ReachError
from reach_workers.file import File, FileError, ids_in
from reach_workers.file_store import FileOwner, FileStore

# A schema that takes the first and not the second asks for a handle, and not just for some text.
_AN_ID, _NOT_AN_ID = (f"file_{'0' * 8}_{each * 24}" for each in "0z")
_UPLOAD_FIELDS = {"text", "base64", "filename", "content_type"}


async def store_arguments(store: FileStore, call: Call, tool: Tool) -> None:
    """Replaces each path that stands where the tool takes a file."""

    async def stored(value: Any, schemas: list[Subschema]) -> Any:
        if isinstance(value, dict):
            return {key: await stored(each, _of_member(schemas, value, key)) for key, each in value.items()}
        if isinstance(value, list):
            return [await stored(each, _of_member(schemas, value, at)) for at, each in enumerate(value)]
        if isinstance(value, str) and any(_wants_handle(each, value) for each in schemas):
            file = _opened(value)
            return (await store.put(FileOwner.of(call), file.name, file.type, file.stream())).file
        return value

    call.arguments = await stored(call.arguments, [Subschema(tool.input_schema)])


async def save_results(store: FileStore, call: Call, data: Any) -> list[Path]:
    """Each into a new folder: the tool chose its name, which could mean something in the project's."""
    saved = []
    for file_id in ids_in(msgspec.json.encode(data)):
        try:
            handle = await store.find(file_id, FileOwner.of(call))
        except FileError:  # only text that looks like a handle
            continue
        saved.append(await save(handle.name, store.read(handle), tempfile.mkdtemp(prefix="reach-run-")))
    return [path for path in saved if path]


def _opened(path: str) -> File:
    try:
        return File(Path(path).expanduser())
    except (OSError, ValueError, RuntimeError) as error:  # also a NUL in the path, or an unknown ~user
        raise ReachError(f"Cannot read the file {path!r}: {getattr(error, 'strerror', error)}.") from None


def _wants_handle(schema: Subschema, value: str) -> bool:
    accepts = schema.validator.is_valid
    # An API's upload also takes its content as text, so the path itself would be sent as the file.
    is_upload = accepts(_AN_ID) and schema.keywords.get("properties", {}).keys() == _UPLOAD_FIELDS
    return is_upload or (not accepts(value) and accepts(_AN_ID) and not accepts(_NOT_AN_ID))


def _of_member(schemas: list[Subschema], container: Any, key: str | int) -> list[Subschema]:
    applying = list(schemas)
    for schema in applying:
        others = (*schema.also_applying(container), *schema.branches("anyOf"), *schema.branches("oneOf"))
        applying += [each for each in others if each not in applying]
    return [member for schema in applying for member in schema.of_member(key)]
