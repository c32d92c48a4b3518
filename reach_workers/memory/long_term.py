"""Remembering and searching, by meaning where there is an embedding model and by words in any case."""

import re
import time
import unicodedata
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from reach_workers.errors import ConfigError, ReachError, install_command
from reach_workers.logs import warn
from reach_workers.search.embeddings import Embedder, load_embedder
from reach_workers.search.lexical import Bm25, terms
from reach_workers.settings import Settings
from reach_workers.store.database import StoreDatabase
from reach_workers.store.memory import MemoryEntry, MemoryStore, VectorSearch
from reach_workers.store.tables import now_ms, storable_text

if TYPE_CHECKING:
    from reach_workers.search.embeddings import Vectors

T = TypeVar("T")

_CANDIDATES = 50  # by words, and as many by meaning
_BATCH = 32
_WORDS_SHARE = 0.25  # how far shared words close the gap between a cosine and 1
_BM25_SHARE = 0.15  # of the order, beside relevance
_RETRY_SECONDS = 60

_OPENING = re.compile(r"^(please )?(remember|note|keep in mind)( that |: )", re.IGNORECASE)
_CAPITALISED = re.compile(r"^[A-Z](?=[a-z']+,? )")
_SPELLINGS = {"’": "'", "can't": "cannot", "won't": "will not", "n't ": " not "}


class MemoryMatch(NamedTuple):
    entry: MemoryEntry
    relevance: float  # from 0 to 1, whatever else was found


class Memory:
    """Synchronous and safe to share between threads. Raises `Unavailable` while the database is away."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._database = StoreDatabase(settings.database_url)
        self._retry_at = 0.0
        self.entries = MemoryStore(self._database)
        self.neighbours = VectorSearch(self._database)

    def close(self) -> None:
        self._database.close()

    def remember(self, space: str, text: str) -> tuple[str, bool]:
        """The note's id, and whether it merged with one that said the same."""
        note = _entry(space, text.strip(), None, 0, normalize_note(text))
        self._with_embedder(lambda embedder: self._embed(embedder, [note]))
        return note.id, self.entries.add_note(note)

    def add_document(
        self, space: str, source: str, passages: list[str], advance: Callable[[int], None]
    ) -> None:
        """Replaces the whole document or, if the model fails, none of it."""
        entries = [_entry(space, text, source, part, text) for part, text in enumerate(passages, 1)]
        embedder = load_embedder(self._settings)
        for first in range(0, len(entries), _BATCH):
            if embedder:
                self._embed(embedder, entries[first : first + _BATCH])
            advance(len(entries[first : first + _BATCH]))
        self.entries.replace_document(space, source, entries)

    def reindex(self) -> int:
        """Embeds some of the entries that the current model has not seen: call it until it gives 0."""
        if not (embedder := load_embedder(self._settings)):
            raise ConfigError(f"There is no embedding model: {install_command('semantic')}")
        return self._embed_stale(embedder, None, _model(embedder, embedder.embed(["size"])[0]))

    def search(self, spaces: Sequence[str], query: str, k: int, min_relevance: float) -> list[MemoryMatch]:
        """Best first. What is returned counts as used."""
        query = storable_text(query)
        wanted = set(terms(query))
        by_words = self.entries.with_words(spaces, wanted, _CANDIDATES)
        cosines = self._with_embedder(lambda embedder: self._cosines(embedder, spaces, query, by_words)) or {}
        entries = self.entries.live([*by_words, *cosines])
        found = [each for each in _ranked(entries, wanted, cosines) if each.relevance >= min_relevance][:k]
        self.entries.touch(each.entry for each in found)
        return found

    def _cosines(
        self, embedder: Embedder, spaces: Sequence[str], query: str, also: list[str]
    ) -> dict[str, float]:
        if not embedder.suits(query):
            return {}
        vector = embedder.embed([query])[0]
        self._embed_stale(embedder, spaces, model := _model(embedder, vector))
        return self.neighbours.cosines(spaces, model, vector, _CANDIDATES, also)

    def _embed_stale(self, embedder: Embedder, spaces: Sequence[str] | None, model: str) -> int:
        if stale := self.entries.not_embedded(model, spaces, _BATCH):
            self._embed(embedder, stale)
            self.entries.set_vectors(stale)
        return len(stale)

    def _embed(self, embedder: Embedder, entries: list[MemoryEntry]) -> None:
        suited = [each for each in entries if embedder.suits(each.text)]
        vectors = embedder.embed([each.text for each in suited] or ["size"])
        for entry in entries:
            entry.model, entry.vector = _model(embedder, vectors[0]), None
        for entry, vector in zip(suited, vectors, strict=False):
            entry.vector = self.neighbours.stored(vector)

    def _with_embedder(self, work: Callable[[Embedder], T]) -> T | None:
        """Without a model, or with one that fails, memory goes on by words."""
        try:
            if time.monotonic() >= self._retry_at and (embedder := load_embedder(self._settings)):
                return work(embedder)
        except ReachError as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            warn(
                "memory_by_words",
                f"{str(error).rstrip('.')}. For a minute, memory is searched by words alone.",
            )
        return None


def _entry(space: str, text: str, source: str | None, part: int, identity: str) -> MemoryEntry:
    name = sha256(repr((space, source, part, identity)).encode()).hexdigest()[:20]
    text, now = storable_text(text), now_ms()
    return MemoryEntry(id=name, space=space, text=text, source=source, part=part, created_at=now, used_at=now)


def _model(embedder: Embedder, vector: "Vectors") -> str:
    """The model's name with its vectors' size, since a server may swap the model behind a name."""
    return f"{embedder.name}/{len(vector)}"


def _ranked(entries: list[MemoryEntry], wanted: set[str], cosines: dict[str, float]) -> list[MemoryMatch]:
    words = [terms(each.text) for each in entries]
    found = [
        MemoryMatch(entry, _relevance(wanted, set(own), cosines.get(entry.id)))
        for entry, own in zip(entries, words, strict=True)
    ]
    bm25 = Bm25([(own, 1.0)] for own in words).scores(wanted)
    weight = _BM25_SHARE / max([1, *bm25])
    order = sorted(range(len(found)), key=lambda at: -found[at].relevance - weight * bm25[at])
    return [found[at] for at in order]


def _relevance(wanted: set[str], own: set[str], cosine: float | None) -> float:
    overlap = len(wanted & own) / max(1, min(len(wanted), len(own)))
    if cosine is None:
        return overlap
    cosine = min(1.0, max(0.0, cosine))
    return cosine + (1 - cosine) * _WORDS_SHARE * overlap


def normalize_note(note: str) -> str:
    """Two notes merge if this is the same for both. It sets aside only what carries no fact.

    Embeddings cannot decide this: "the limit is 50" is nearer to "the limit is 500" than to most rewordings.
    """
    text = " ".join(unicodedata.normalize("NFC", note).split())
    plain = _OPENING.sub("", text).rstrip(".!。！ ")
    for written, meant in _SPELLINGS.items():
        plain = plain.replace(written, meant)
    # Any other capital may tell Bill from the bill, and "a" may name a row or a plan.
    return _CAPITALISED.sub(lambda first: first[0].lower(), plain).replace(" the ", " ") or text
