"""The copy of what is used of each budget, for a Redis that has been emptied."""

from collections.abc import Sequence

from reach_workers.store.database import StoreDatabase, run

# A sum's id, the end of its period, a user, the amount as text, and when that changed (in microseconds).
BudgetRow = tuple[str, int, str, str, int]

# Of two keepers, the slower must not put an older amount back.
_SAVE = """INSERT INTO budget_amounts AS old (sum_id, ends_at, user_id, amount, changed_at)
VALUES (?, ?, ?, ?, ?) ON CONFLICT (ends_at, sum_id, user_id) DO UPDATE
SET amount = excluded.amount, changed_at = excluded.changed_at WHERE excluded.changed_at > old.changed_at"""


class BudgetStore:
    """Users are kept as bytes, because PostgreSQL's text cannot hold every character of a name."""

    def __init__(self, database: StoreDatabase) -> None:
        self._database = database

    def save(self, rows: Sequence[BudgetRow]) -> None:
        """Also forgets the periods that had ended by then, on Redis's clock."""
        with self._database.write() as connection:
            for sum_id, ends_at, user, amount, changed_at in rows:
                run(connection, _SAVE, sum_id, ends_at, user.encode(), amount, changed_at)
            run(connection, "DELETE FROM budget_amounts WHERE ends_at < ?", rows[0][4] // 1000)

    def load(self) -> list[BudgetRow]:
        query = "SELECT sum_id, ends_at, user_id, amount, changed_at FROM budget_amounts"
        with self._database.read() as connection:
            rows = run(connection, query).fetchall()
        return [(sum_id, ends, bytes(user).decode(), amount, at) for sum_id, ends, user, amount, at in rows]
