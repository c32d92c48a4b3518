"""The two sources of embeddings, a local ONNX model and a remote endpoint, and the cache of their vectors."""

import atexit
import hashlib
import sqlite3
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
import msgspec
import numpy as np

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.logs import warn
from reach_workers.search.embeddings import Embedder, Vectors
from reach_workers.settings import cache_folder

MAX_TOKENS = 256

_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
_CHINESE = "请帮我查询这个问题"


class OnnxEmbedder(Embedder):
    """A text's vector is the mean of its tokens' vectors."""

    def __init__(self, source: Path | str) -> None:
        # Imported here, since an endpoint needs neither.
        import onnxruntime
        from tokenizers import Tokenizer, Truncation

        self._truncation = Truncation(MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the process has calls to serve as well
        try:
            tokenizer, weights = _file(source, ("tokenizer.json",)), _file(source, _WEIGHTS)
            self._tokenizer = Tokenizer.from_file(tokenizer).compile()
            self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        except Exception as error:  # the three libraries' errors share no base class
            raise ConfigError(f"Could not load the embedding model {source}: {error}") from error
        self._inputs = [each.name for each in self._session.get_inputs()]
        with weights.open("rb") as file:
            self.name = f"{Path(source).name}@{hashlib.file_digest(file, 'sha256').hexdigest()[:12]}"
        # A vocabulary made for English loses most Chinese characters.
        self.english_only = not set(_CHINESE) <= set(self._tokenizer.decode(self._ids(_CHINESE)))
        # A background thread that is inside the runtime when Python exits would abort the process.
        self._running = threading.Lock()
        atexit.register(self._running.acquire, timeout=5)

    def embed(self, texts: Sequence[str]) -> Vectors:
        # One at a time: in a batch, a quantised model's vector depends on the other texts.
        return unit(np.array([self._tokens(text).mean(axis=0) for text in texts]))

    def embed_parts(self, text: str) -> Vectors:
        tokens = self._tokens(text)
        return unit(np.vstack([tokens.mean(axis=0), tokens]))

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, padding=None, truncation=self._truncation).ids

    def _tokens(self, text: str) -> Vectors:
        ids = np.array([self._ids(text)], np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        with self._running:
            outputs = self._session.run(None, {name: given[name] for name in self._inputs})
        return np.atleast_2d(np.asarray(outputs[0][0], np.float32))


def _file(source: Path | str, names: tuple[str, ...]) -> Path:
    if isinstance(source, str):
        return _from_hub(source, names)
    for name in names:
        if (source / name).is_file():
            return source / name
    raise FileNotFoundError(f"the folder has no {' or '.join(names)}")


def _from_hub(model: str, names: tuple[str, ...]) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    # The cache first, so that a start needs no network.
    for name in names:
        if isinstance(path := try_to_load_from_cache(model, name), str):
            return Path(path)
    for name in names:
        with suppress(RemoteEntryNotFoundError):
            return Path(hf_hub_download(model, name))
    raise FileNotFoundError(f"it has no {' or '.join(names)}")


_QUERY_SECONDS = 5
_BATCH_SECONDS = 60
_RETRY_SECONDS = 30


class _Embedding(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _EmbeddingList(msgspec.Struct):
    data: list[_Embedding]


class RemoteEmbedder(Embedder):
    """`url` is the API's base with the model after `#`: https://api.example.com/v1#small."""

    def __init__(self, url: str, key: str | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or not parts.fragment:
            raise ConfigError("Write an endpoint in REACH_EMBEDDINGS as https://HOST/v1#MODEL.")
        path = f"{parts.path.rstrip('/').removesuffix('/embeddings')}/embeddings"
        self._url = parts._replace(path=path, fragment="").geturl()
        self._model = unquote(parts.fragment)
        self.name = f"{parts.netloc.rpartition('@')[2]}{path}#{self._model}"  # without credentials
        self._client = httpx.Client(headers={"Authorization": f"Bearer {key}"} if key else None)
        self._retry_at = 0.0
        self._failure = ""

    def embed(self, texts: Sequence[str]) -> Vectors:
        # Otherwise every search would wait for a dead server's timeout.
        if time.monotonic() < self._retry_at:
            raise Unavailable(self._failure)
        try:
            return self._ask(texts)
        except (httpx.HTTPError, msgspec.DecodeError, ValueError) as error:
            self._failure = f"The embedding endpoint {self.name} failed: {_cause(error)}"
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            raise Unavailable(self._failure) from None

    def _ask(self, texts: Sequence[str]) -> Vectors:
        timeout = httpx.Timeout(_QUERY_SECONDS if len(texts) == 1 else _BATCH_SECONDS, connect=_QUERY_SECONDS)
        response = self._client.post(self._url, json={"model": self._model, "input": texts}, timeout=timeout)
        items = msgspec.json.decode(response.raise_for_status().content, type=_EmbeddingList).data
        if len(items) != len(texts):
            raise ValueError(f"it gave {len(items)} vectors for {len(texts)} texts")
        items.sort(key=lambda item: item.index)
        return unit(np.array([item.embedding for item in items], np.float32))


def _cause(error: Exception) -> str:
    """httpx's own messages may repeat the URL or a header, and so a key."""
    if isinstance(error, httpx.HTTPStatusError):
        return f"HTTP {error.response.status_code}"
    return type(error).__name__ if isinstance(error, httpx.HTTPError) else str(error)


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
