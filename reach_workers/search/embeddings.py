"""Texts as unit vectors. Importing this module loads neither numpy nor a model."""

import re
import threading
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from reach_workers.errors import ConfigError, install_command
from reach_workers.settings import Settings

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

Vectors: TypeAlias = "NDArray[numpy.float32]"  # one to a row

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

_EXTRA = ("numpy", "onnxruntime", "threadpoolctl", "tokenizers", "huggingface_hub")
_LETTER = re.compile(r"[^\W\d_]")
_LATIN_SHARE = 0.75
_loading = threading.Lock()


class Embedder(ABC):
    """Its methods block, and are safe to share between threads. An endpoint's may raise `Unavailable`."""

    name: str  # the same for as long as the vectors are comparable
    english_only = False

    @abstractmethod
    def embed(self, texts: Sequence[str]) -> Vectors:
        """A unit vector for each of one or more texts."""

    def embed_parts(self, text: str) -> Vectors:
        """The text's vector, and after it one for each token, where the model gives those."""
        return self.embed([text])

    def suits(self, text: str) -> bool:
        """Whether the text's vector would mean anything."""
        letters = _LETTER.findall(text)
        if not self.english_only or text.isascii():
            return bool(letters)
        latin = sum("LATIN" in unicodedata.name(letter, "") for letter in letters)
        return latin > _LATIN_SHARE * len(letters)


def load_embedder(settings: Settings) -> Embedder | None:
    """What REACH_EMBEDDINGS names, loaded once; None when it is `off`, or unset on the base install.

    Blocks, perhaps for a download. Raises `ConfigError` or `Unavailable`.
    """
    choice = settings.get("EMBEDDINGS")
    if choice and choice.lower() == "off":
        return None
    if not all(map(find_spec, _EXTRA)):
        if choice:
            raise ConfigError(f"REACH_EMBEDDINGS needs the semantic extra: {install_command('semantic')}")
        return None
    with _loading:
        if choice and "://" in choice:
            return _endpoint(choice, settings.get("EMBEDDINGS_KEY"))
        return _model(_folder_or_name(choice, settings.root) if choice else DEFAULT_MODEL)


def _folder_or_name(choice: str, root: Path) -> Path | str:
    folder = root / Path(choice).expanduser()
    return folder if folder.exists() or choice.startswith((".", "/", "~")) else choice


@cache
def _endpoint(url: str, key: str | None) -> Embedder:
    from reach_workers.search.embedders import RemoteEmbedder

    return RemoteEmbedder(url, key)


@cache
def _model(source: Path | str) -> Embedder:
    from reach_workers.search.embedders import OnnxEmbedder

    return OnnxEmbedder(source)
