"""The rows of long-term memory, and their search by words and by vectors. Archived rows are not indexed."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs
from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    case,
    delete,
    func,
    insert,
    or_,
    select,
    text,
    true,
    type_coerce,
    update,
)

from reach_workers.errors import ToolError, Unavailable
from reach_workers.logs import warn
from reach_workers.search.lexical import terms
from reach_workers.store.database import StoreDatabase, insert_many
from reach_workers.store.tables import memories, memory_terms, now_ms, storable_text

DAY_MS = 86_400_000
ARCHIVE_AFTER_DAYS = 180
MAX_NOTES = 10_000  # in one space, archived ones aside
_AT_ONCE = 500

LIVE = memories.c.archived_at.is_(None)
Condition = ColumnElement[bool]

_ROWS_AT_ONCE = 2000
_HAS_PGVECTOR = "SELECT to_regtype('vector') IS NOT NULL"


class MemoryEntry(Struct, kw_only=True):
    id: str
    space: str
    text: str
    source: str | None = None  # the document that it is a passage of
    part: int = 0
    created_at: int
    used_at: int
    archived_at: int | None = None
    model: str = ""  # the embedding model that has seen it, even if that gave it no vector
    vector: Any = None  # in the database's own form


def entries_in(spaces: Sequence[str] | None = None, name: str | None = None) -> Condition:
    """A condition on spaces and on a name, which is an entry's id, a document's source or its folder."""
    source = memories.c.source
    within = memories.c.space.in_(spaces) if spaces is not None else true()
    if name is None:
        return within
    folder = f"{name.rstrip('/')}/"
    return within & or_(memories.c.id == name, source == name, func.substr(source, 1, len(folder)) == folder)


class MemoryStore:
    """Synchronous and safe to share between threads. Raises `Unavailable` while the database is away."""

    def __init__(self, database: StoreDatabase) -> None:
        self._database = database

    def add_note(self, note: MemoryEntry) -> bool:
        """Returns whether it replaced a note with the same id, even an archived one."""
        this, notes = memories.c.id == note.id, entries_in([note.space]) & LIVE & memories.c.source.is_(None)
        with self._database.write() as connection:
            earlier = _read(connection, this)
            if connection.execute(select(func.count()).where(notes & ~this)).scalar_one() >= MAX_NOTES:
                raise ToolError(
                    f"This memory holds {MAX_NOTES:,} notes, which is the most. Forget some first."
                )
            note.created_at = earlier[0].created_at if earlier else note.created_at
            _delete(connection, this)
            _insert(connection, [note])
        return bool(earlier)

    def replace_document(self, space: str, source: str, passages: list[MemoryEntry]) -> None:
        with self._database.write() as connection:
            _delete(connection, entries_in([space]) & (memories.c.source == source))
            _insert(connection, passages)

    def delete_note(self, spaces: Sequence[str], note_id: str) -> int:
        this = memories.c.id == storable_text(note_id)
        return self.delete(entries_in(spaces) & this & memories.c.source.is_(None))

    def delete(self, which: Condition) -> int:
        with self._database.write() as connection:
            return _delete(connection, which)

    def read(self, which: Condition, limit: int | None = None) -> list[MemoryEntry]:
        """The matching entries, without their vectors."""
        with self._database.read() as connection:
            return _read(connection, which, limit)

    def live(self, ids: Sequence[str]) -> list[MemoryEntry]:
        return self.read(memories.c.id.in_(ids) & LIVE)

    def not_embedded(self, model: str, spaces: Sequence[str] | None, limit: int) -> list[MemoryEntry]:
        """Entries that this model has not seen."""
        # Two ranges can use the index, where `<>` would read every entry.
        other = (memories.c.model < model) | (memories.c.model > model)
        return self.read(entries_in(spaces) & LIVE & other, limit)

    def sources(self, which: Condition) -> list[str]:
        with self._database.read() as connection:
            named = select(memories.c.source).where(which, memories.c.source.is_not(None)).distinct()
            return list(connection.execute(named).scalars())

    def with_words(self, spaces: Sequence[str], wanted: Iterable[str], count: int) -> list[str]:
        """The ids of the entries that have most of these terms, rare ones counting for more."""
        index = memory_terms.c
        having = index.space.in_(spaces) & index.term.in_(list(wanted))
        with self._database.read() as connection:
            counts = connection.execute(select(index.term, func.count()).where(having).group_by(index.term))
            if not (rarity := {term: entries**-0.5 for term, entries in counts}):
                return []
            best = func.sum(case(rarity, value=index.term)).desc()
            ranked = select(index.id).where(having).group_by(index.id).order_by(best, index.id)
            return list(connection.execute(ranked.limit(count)).scalars())

    def set_vectors(self, entries: list[MemoryEntry]) -> None:
        with self._database.write() as connection:
            for each in entries:
                # A passage may have been replaced since it was read.
                same = (memories.c.id == each.id) & (memories.c.text == each.text)
                connection.execute(update(memories).where(same).values(model=each.model, vector=each.vector))

    def touch(self, entries: Iterable[MemoryEntry]) -> None:
        """Marks entries as used, at most once a day, so that a search seldom needs the write lock."""
        if ids := [each.id for each in entries if each.used_at < now_ms() - DAY_MS]:
            with self._database.write() as connection:
                connection.execute(update(memories).where(memories.c.id.in_(ids)).values(used_at=now_ms()))

    def archive_unused(self) -> int:
        """Archives a batch of unused entries, and counts them. Call it until it returns 0."""
        unused = LIVE & (memories.c.used_at < now_ms() - ARCHIVE_AFTER_DAYS * DAY_MS)
        with self._database.write() as connection:
            ids = list(connection.execute(select(memories.c.id).where(unused).limit(_AT_ONCE)).scalars())
            connection.execute(delete(memory_terms).where(memory_terms.c.id.in_(ids)))
            connection.execute(update(memories).where(memories.c.id.in_(ids)).values(archived_at=now_ms()))
        return len(ids)

    def restore(self, which: Condition) -> int:
        total = 0
        while True:
            with self._database.write() as connection:
                if not (found := _read(connection, which & ~LIVE, _AT_ONCE)):
                    return total
                these = memories.c.id.in_([each.id for each in found])
                connection.execute(update(memories).where(these).values(archived_at=None, used_at=now_ms()))
                _index(connection, found)
            total += len(found)


def _read(connection: Connection, which: Condition, limit: int | None = None) -> list[MemoryEntry]:
    columns = [each for each in memories.c if each.name != "vector"]
    order = (memories.c.space, memories.c.source, memories.c.part, memories.c.created_at)
    rows = connection.execute(select(*columns).where(which).order_by(*order).limit(limit))
    return [MemoryEntry(**row) for row in rows.mappings()]


def _insert(connection: Connection, entries: list[MemoryEntry]) -> None:
    if entries:
        connection.execute(insert(memories), [structs.asdict(each) for each in entries])
        _index(connection, entries)


def _index(connection: Connection, entries: list[MemoryEntry]) -> None:
    rows = ((each.space, term, each.id) for each in entries for term in set(terms(each.text)))
    insert_many(connection, memory_terms, sorted(rows))


def _delete(connection: Connection, which: Condition) -> int:
    connection.execute(delete(memory_terms).where(memory_terms.c.id.in_(select(memories.c.id).where(which))))
    return connection.execute(delete(memories).where(which)).rowcount


if TYPE_CHECKING:
    from reach_workers.search.embeddings import Vectors


class VectorSearch:
    """Finds the entries nearest to a vector: with pgvector where the server has it, or else by a scan.

    Both are exact. An approximate index would miss entries once it is filtered to one caller's spaces.
    """

    def __init__(self, database: StoreDatabase) -> None:
        self._database = database

    def stored(self, vector: "Vectors") -> Any:
        return vector.astype("<f4").tobytes() if self._database.is_sqlite else vector.tolist()

    def cosines(
        self, spaces: Sequence[str], model: str, query: "Vectors", count: int, also: Sequence[str]
    ) -> dict[str, float]:
        """By id, for the nearest `count` and for `also`. Another model's vectors are never compared."""
        comparable = entries_in(spaces) & LIVE & (memories.c.model == model) & memories.c.vector.is_not(None)
        nearest = _by_pgvector if self.uses_pgvector else self._by_scan
        with self._database.read() as connection:
            found = nearest(connection, comparable, query, count)
            rest = [each for each in also if each not in found]
            return found | nearest(connection, comparable & memories.c.id.in_(rest), query, len(rest))

    @cached_property
    def uses_pgvector(self) -> bool:
        if self._database.is_sqlite:
            return False
        # Refused if the server lacks it, or this role may not add it.
        with suppress(Unavailable), self._database.write() as connection:
            connection.exec_driver_sql("CREATE EXTENSION IF NOT EXISTS vector")
        with self._database.read() as connection:
            if connection.exec_driver_sql(_HAS_PGVECTOR).scalar():
                return True
        warn("memory_without_pgvector", "The database has no pgvector, so memory is searched more slowly.")
        return False

    def _by_scan(
        self, connection: Connection, which: Condition, query: "Vectors", count: int
    ) -> dict[str, float]:
        return {name: cosine for cosine, name in heapq.nlargest(count, self._scan(connection, which, query))}

    def _scan(
        self, connection: Connection, which: Condition, query: "Vectors"
    ) -> Iterator[tuple[float, str]]:
        import numpy as np

        wanted = select(memories.c.id, memories.c.vector).where(which)
        for rows in connection.execute(wanted.execution_options(yield_per=_ROWS_AT_ONCE)).partitions():
            ids, stored = zip(*rows, strict=True)
            flat = np.frombuffer(b"".join(stored), "<f4") if self._database.is_sqlite else np.array(stored)
            # einsum, since a matrix product would wake threads on cores that calls need.
            yield from zip(np.einsum("ij,j", flat.reshape(len(ids), -1), query).tolist(), ids, strict=True)


def _by_pgvector(connection: Connection, which: Condition, query: "Vectors", count: int) -> dict[str, float]:
    distance = text("CAST(memories.vector AS vector) <#> CAST(:query AS vector)")
    column = type_coerce(distance.bindparams(query=str(query.tolist())), Double).label("distance")
    rows = connection.execute(select(memories.c.id, column).where(which).order_by(column).limit(count))
    return {name: -negated for name, negated in rows}
