"""Making vectors unit length, and keeping them on disk so that each text is embedded once."""

import hashlib
import sqlite3
from collections.abc import Iterable
from contextlib import closing

import numpy as np

from reach_workers.logs import warn
from reach_workers.search.embeddings import Embedder, Vectors
from reach_workers.settings import cache_folder

_MAX_KEPT = 200_000
_BATCH = 64


def unit(vectors: Vectors) -> Vectors:
    """A zero vector stays zero."""
    lengths = np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
    return np.asarray(vectors / lengths, np.float32)


def embed_once(embedder: Embedder, texts: Iterable[str]) -> dict[str, Vectors]:
    """Each text's vector, from the user's cache folder where it is there. The texts are not stored."""
    keys = {text: hashlib.sha256(f"{embedder.name}\0{text}".encode()).digest() for text in texts}
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return _through(str(folder / "vectors.db"), embedder, keys)
    except (OSError, sqlite3.Error) as error:
        warn("routing.cache_unusable", f"Vectors cannot be kept in {folder}: {error}")
        return _through(":memory:", embedder, keys)


def _through(path: str, embedder: Embedder, keys: dict[str, bytes]) -> dict[str, Vectors]:
    found: dict[str, Vectors] = {}
    texts = list(keys)
    with closing(sqlite3.connect(path, timeout=30)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB NOT NULL)")
        # A batch at a time: an interrupted run keeps its work, and other processes can use it meanwhile.
        for start in range(0, len(texts), _BATCH):
            batch = texts[start : start + _BATCH]
            found |= _read(database, {keys[text]: text for text in batch})
            if missing := [text for text in batch if text not in found]:
                found |= zip(missing, embedder.embed(missing), strict=True)
                _write(database, [(keys[text], found[text].tobytes()) for text in missing])
    return found


def _read(database: sqlite3.Connection, texts: dict[bytes, str]) -> dict[str, Vectors]:
    query = f"SELECT key, vector FROM vectors WHERE key IN ({','.join('?' * len(texts))})"
    return {texts[key]: np.frombuffer(blob, np.float32) for key, blob in database.execute(query, list(texts))}


def _write(database: sqlite3.Connection, rows: list[tuple[bytes, bytes]]) -> None:
    with database:
        database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
        database.execute(
            "DELETE FROM vectors WHERE rowid <= (SELECT max(rowid) FROM vectors) - ?", [_MAX_KEPT]
        )
