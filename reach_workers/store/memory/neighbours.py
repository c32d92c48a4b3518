"""The entries nearest to a vector: by pgvector where the server has it, else by a scan in this process.

Both are exact. An approximate index would miss entries once it is filtered to one caller's spaces.
"""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Double, select, text, type_coerce

from reach_workers.errors import Unavailable
from reach_workers.logs import warn
from reach_workers.store.database import Database
from reach_workers.store.memory.entries import LIVE, Condition, chosen
from reach_workers.store.tables import memories

if TYPE_CHECKING:
    from reach_workers.search.embeddings import Vectors

_ROWS_AT_ONCE = 2000
_HAS_PGVECTOR = "SELECT to_regtype('vector') IS NOT NULL"


class Neighbours:
    def __init__(self, database: Database) -> None:
        self._database = database

    def stored(self, vector: "Vectors") -> Any:
        return vector.astype("<f4").tobytes() if self._database.is_sqlite else vector.tolist()

    def cosines(
        self, spaces: Sequence[str], model: str, query: "Vectors", count: int, also: Sequence[str]
    ) -> dict[str, float]:
        """By id, for the nearest `count` and for `also`. Another model's vectors are never compared."""
        comparable = chosen(spaces) & LIVE & (memories.c.model == model) & memories.c.vector.is_not(None)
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
