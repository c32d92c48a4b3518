"""A sentence embedding model in ONNX form, from Hugging Face or from a folder."""

import atexit
import hashlib
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer, Truncation

from reach_workers.errors import ConfigError
from reach_workers.search.embeddings import Embedder, Vectors
from reach_workers.search.vectors import unit

MAX_TOKENS = 256

_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
_CHINESE = "请帮我查询这个问题"


class OnnxModel(Embedder):
    """A text's vector is the mean of its tokens' vectors."""

    def __init__(self, source: Path | str) -> None:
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
        return self._tokenizer.encode(text, padding=None, truncation=Truncation(MAX_TOKENS)).ids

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
