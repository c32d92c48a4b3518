"""How much real SQL the guard lets through unharmed, and how long it takes.

    python benchmarks/sql.py [FOLDER]

FOLDER (default: ../shared/data/sql) holds Spider's development queries and schemas, and GPT-4's answers to
the same questions as DAIL-SQL published them. Each query runs directly and through the guard, on generated
rows in SQLite.
"""

import json
import random
import re
import sqlite3
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from reach_workers.connectors.sql.database import Rows, driver_for
from reach_workers.connectors.sql.guard import check
from reach_workers.connectors.sql.runtime import read_schema
from reach_workers.connectors.sql.spec import DEFAULT_ROWS, Database, quote
from reach_workers.sandbox.runtime import Failed

SETS = ("spider", "dail-gpt4")
ROWS_PER_TABLE = 40


@dataclass
class Tally:
    queries: int = 0
    accepted: int = 0  # by SQLite
    stars: int = 0
    passed: int = 0
    same: int = 0
    with_rows: int = 0
    seconds: list[float] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def share(self, count):
        return count / (self.accepted - self.stars)

    def __str__(self):
        return (
            f"{self.queries} queries, {self.accepted} accepted by SQLite, {self.stars} with SELECT *\n"
            f"  pass the guard: {self.passed} ({self.share(self.passed):.2%})\n"
            f"  same rows: {self.same} ({self.share(self.same):.2%}), {self.with_rows} not empty\n"
            f"  guard, median: {statistics.median(self.seconds) * 1000:.2f} ms"
        )


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def generate(path, described, queries):
    """Values come partly from the queries' own comparisons, so that their filters find rows."""
    chance, wanted = random.Random(described["db"]), defaultdict(list)
    for column, text, number in re.findall(r"""(\w+)\s*(?:[=<>]+|LIKE)\s*(?:['"](.*?)['"]|(\d+))""", queries):
        wanted[column.lower()].append(int(number) if number else text.replace("%", ""))

    def value(name):
        if wanted[name.lower()] and chance.random() < 0.5:
            return chance.choice(wanted[name.lower()])
        return None if chance.random() < 0.03 else chance.randint(1, 20)

    with closing(sqlite3.connect(path)) as database, database:
        for table, columns in described["tables"].items():
            if table != "sqlite_sequence":
                listed = (
                    f"{quote(n, 'sqlite')} {'TEXT' if k == 'text' else 'NUMERIC'}" for n, k in columns.items()
                )
                database.execute(f"CREATE TABLE {quote(table, 'sqlite')} ({', '.join(listed)})")
                rows = [[value(name) for name in columns] for _ in range(ROWS_PER_TABLE)]
                marks = ", ".join("?" * len(columns))
                database.executemany(f"INSERT INTO {quote(table, 'sqlite')} VALUES ({marks})", rows)


def compare(query, direct, connection, schema, tally):
    tally.queries += 1
    try:
        cursor = direct.execute(query)
        expected = [list(row) for row in cursor.fetchmany(DEFAULT_ROWS + 1)]
    except sqlite3.Error:
        return
    tally.accepted += 1
    rows = Rows(DEFAULT_ROWS)
    try:
        began = time.perf_counter()
        checked = check(query, schema, DEFAULT_ROWS + 1)
        tally.seconds.append(time.perf_counter() - began)
        tally.passed += 1
        with connection.translated_errors():
            connection.read(checked.statement, (), rows)
    except Failed as error:
        if re.search(r"(?i)select\s+(distinct\s+)?\*|[.,]\s*\*", query) and "SELECT *" in str(error):
            tally.stars += 1
        else:
            tally.faults.append(f"{query}\n    {error}")
        return
    whole = (len(cursor.description), expected[:DEFAULT_ROWS], len(expected) > DEFAULT_ROWS)
    if (len(rows.columns), rows.rows, rows.has_more) == whole:
        tally.same += 1
        tally.with_rows += bool(expected)
    else:
        tally.faults.append(f"{query}\n    other rows")


def measure(folder):
    tallies = {name: Tally() for name in SETS}
    queries = [(name, line) for name in SETS for line in lines(folder / name / "queries.jsonl")]
    for described in lines(folder / "spider" / "schemas.jsonl"):
        own = [(name, line["sql"]) for name, line in queries if line["db"] == described["db"]]
        with tempfile.TemporaryDirectory() as temp:
            generate(Path(temp, "data.db"), described, "\n".join(query for _, query in own))
            server = driver_for("sqlite:///data.db", Database(credential_env="URL", tables=("*",)), temp)
            with (
                closing(sqlite3.connect(Path(temp, "data.db"))) as direct,
                closing(server.connect()) as guarded,
            ):
                schema = read_schema(guarded, server)
                for name, query in own:
                    compare(query, direct, guarded, schema, tallies[name])
    return tallies


if __name__ == "__main__":
    default = Path(__file__).resolve().parents[2] / "shared" / "data" / "sql"
    for name, tally in measure(Path(sys.argv[1]) if sys.argv[1:] else default).items():
        print(f"{name}: {tally}", *tally.faults, sep="\n  ")
