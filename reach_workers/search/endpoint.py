"""Embeddings from an OpenAI-compatible server."""

import time
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

import httpx
import msgspec
import numpy as np

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.search.embeddings import Embedder, Vectors
from reach_workers.search.vectors import unit

_QUERY_SECONDS = 5
_BATCH_SECONDS = 60
_REST_SECONDS = 30


class _Item(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _Answer(msgspec.Struct):
    data: list[_Item]


class Endpoint(Embedder):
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
        self._resting_until = 0.0
        self._failure = ""

    def embed(self, texts: Sequence[str]) -> Vectors:
        # Otherwise every search would wait for a dead server's timeout.
        if time.monotonic() < self._resting_until:
            raise Unavailable(self._failure)
        try:
            return self._ask(texts)
        except (httpx.HTTPError, msgspec.DecodeError, ValueError) as error:
            self._failure = f"The embedding endpoint {self.name} failed: {_cause(error)}"
            self._resting_until = time.monotonic() + _REST_SECONDS
            raise Unavailable(self._failure) from None

    def _ask(self, texts: Sequence[str]) -> Vectors:
        timeout = httpx.Timeout(_QUERY_SECONDS if len(texts) == 1 else _BATCH_SECONDS, connect=_QUERY_SECONDS)
        response = self._client.post(self._url, json={"model": self._model, "input": texts}, timeout=timeout)
        items = msgspec.json.decode(response.raise_for_status().content, type=_Answer).data
        if len(items) != len(texts):
            raise ValueError(f"it gave {len(items)} vectors for {len(texts)} texts")
        items.sort(key=lambda item: item.index)
        return unit(np.array([item.embedding for item in items], np.float32))


def _cause(error: Exception) -> str:
    """httpx's own messages may repeat the URL or a header, and so a key."""
    if isinstance(error, httpx.HTTPStatusError):
        return f"HTTP {error.response.status_code}"
    return type(error).__name__ if isinstance(error, httpx.HTTPError) else str(error)
