"""The rows of memory. Only an entry that is not archived has its words in the index."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, structs
from sqlalchemy import ColumnElement, Connection, case, delete, func, insert, or_, select, true, update

from reach_workers.errors import ToolError
from reach_workers.search.lexical import terms
from reach_workers.store.database import Database, insert_many
from reach_workers.store.rows import now_ms, storable_text
from reach_workers.store.tables import memories, memory_terms

DAY_MS = 86_400_000
ARCHIVE_AFTER_DAYS = 180
MAX_NOTES = 10_000  # in one space, archived ones aside
_AT_ONCE = 500

LIVE = memories.c.archived_at.is_(None)
Condition = ColumnElement[bool]


class Entry(Struct, kw_only=True):
    id: str
    space: str
    text: str
    source: str | None = None  # the document that it is a passage of
    part: int = 0
    created_at: int
    used_at: int
    archived_at: int | None = None
    model: str = ""  # the one that has seen it, even if that had no vector for it
    vector: Any = None  # in the database's own form


def chosen(spaces: Sequence[str] | None = None, name: str | None = None) -> Condition:
    """`name` is an entry's id, a document's source, or a folder of those."""
    source = memories.c.source
    within = memories.c.space.in_(spaces) if spaces is not None else true()
    if name is None:
        return within
    folder = f"{name.rstrip('/')}/"
    return within & or_(memories.c.id == name, source == name, func.substr(source, 1, len(folder)) == folder)


class Entries:
    """Synchronous and safe to share between threads. Raises `Unavailable` while the database is away."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add_note(self, note: Entry) -> bool:
        """Whether it merged with one of the same id, which then counts as used and leaves the archive."""
        this, notes = memories.c.id == note.id, chosen([note.space]) & LIVE & memories.c.source.is_(None)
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

    def replace_document(self, space: str, source: str, passages: list[Entry]) -> None:
        with self._database.write() as connection:
            _delete(connection, chosen([space]) & (memories.c.source == source))
            _insert(connection, passages)

    def delete_note(self, spaces: Sequence[str], note_id: str) -> int:
        this = memories.c.id == storable_text(note_id)
        return self.delete(chosen(spaces) & this & memories.c.source.is_(None))

    def delete(self, which: Condition) -> int:
        with self._database.write() as connection:
            return _delete(connection, which)

    def read(self, which: Condition, limit: int | None = None) -> list[Entry]:
        """Without their vectors."""
        with self._database.read() as connection:
            return _read(connection, which, limit)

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

    def set_vectors(self, entries: list[Entry]) -> None:
        with self._database.write() as connection:
            for each in entries:
                # A passage may have been replaced since it was read.
                same = (memories.c.id == each.id) & (memories.c.text == each.text)
                connection.execute(update(memories).where(same).values(model=each.model, vector=each.vector))

    def touch(self, entries: Iterable[Entry]) -> None:
        """At most once a day, so that a search seldom needs the write lock."""
        if ids := [each.id for each in entries if each.used_at < now_ms() - DAY_MS]:
            with self._database.write() as connection:
                connection.execute(update(memories).where(memories.c.id.in_(ids)).values(used_at=now_ms()))

    def archive_unused(self) -> int:
        """Some of them: call it until it gives 0."""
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


def _read(connection: Connection, which: Condition, limit: int | None = None) -> list[Entry]:
    columns = [each for each in memories.c if each.name != "vector"]
    order = (memories.c.space, memories.c.source, memories.c.part, memories.c.created_at)
    rows = connection.execute(select(*columns).where(which).order_by(*order).limit(limit))
    return [Entry(**row) for row in rows.mappings()]


def _insert(connection: Connection, entries: list[Entry]) -> None:
    if entries:
        connection.execute(insert(memories), [structs.asdict(each) for each in entries])
        _index(connection, entries)


def _index(connection: Connection, entries: list[Entry]) -> None:
    rows = ((each.space, term, each.id) for each in entries for term in set(terms(each.text)))
    insert_many(connection, memory_terms, sorted(rows))


def _delete(connection: Connection, which: Condition) -> int:
    connection.execute(delete(memory_terms).where(memory_terms.c.id.in_(select(memories.c.id).where(which))))
    return connection.execute(delete(memories).where(which)).rowcount
