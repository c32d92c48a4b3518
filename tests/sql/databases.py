"""One small company on each kind of server, with an administrator's way in."""

import sqlite3
from contextlib import closing, contextmanager

import psycopg

from reach_workers.connectors.sql.database import Rows, driver_for
from reach_workers.connectors.sql.runtime import read_schema
from reach_workers.connectors.sql.spec import Database

DIALECTS = ("postgres", "mysql", "sqlite")
PHONE = "555-0101"
# Hours of work, in plain SQL that the guard lets through.
SLOW = """SELECT count(*) FROM numbers a, numbers b, numbers c, numbers d, numbers e
    WHERE a.n + b.n > c.n * d.n + e.n"""

_COMPANY = [
    "CREATE TABLE teams (id integer PRIMARY KEY, name varchar(40), phone varchar(20))",
    """CREATE TABLE employees ( -- Who works here
        id integer PRIMARY KEY,
        name varchar(40), -- Given name
        phone varchar(20) UNIQUE,
        team_id integer, FOREIGN KEY (team_id) REFERENCES teams (id))""",
    "CREATE TABLE salaries (id integer, amount integer)",
    "CREATE TABLE numbers (n integer)",
    "CREATE TABLE notes (id integer PRIMARY KEY, body text, amount decimal(12, 2))",
    "INSERT INTO teams VALUES (1, 'Sales', '100'), (2, '研发', '200')",
    f"INSERT INTO employees VALUES (1, 'Ada', '{PHONE}', 1), (2, 'Bo', '555-0102', 1), (3, 'Cy', NULL, 2)",
    "INSERT INTO salaries VALUES (1, 987654)",
    "INSERT INTO numbers VALUES " + ", ".join(f"({n})" for n in range(1, 301)),
]
_COMMENTS = {
    "postgres": [
        "COMMENT ON TABLE employees IS 'Who works here'",
        "COMMENT ON COLUMN employees.name IS 'Given name'",
    ],
    "mysql": ["ALTER TABLE employees COMMENT 'Who works here', MODIFY name varchar(40) COMMENT 'Given name'"],
    "sqlite": [],
}
_BUSY = {
    "postgres": "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query ~ 'c.n [*] d.n'",
    "mysql": "SELECT count(*) FROM information_schema.processlist WHERE info LIKE concat('%c.n *', ' d.n%')",
}


class Company:
    def __init__(self, dialect, url, connect):
        self.dialect, self.url, self._connect = dialect, url, connect
        self.admin(*_COMPANY, *_COMMENTS[dialect])

    @classmethod
    def on_postgres(cls, server):
        url = server.new_database()
        return cls("postgres", url, lambda: psycopg.connect(url, autocommit=True))

    @classmethod
    def on_mariadb(cls, server):
        url = server.new_database()
        return cls("mysql", url, lambda: server.connect(url.rpartition("/")[2]))

    @classmethod
    def in_file(cls, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        return cls("sqlite", f"sqlite:///{path}", lambda: sqlite3.connect(path, isolation_level=None))

    def admin(self, *statements):
        """The rows of the last one."""
        with closing(self._connect()) as connection:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            return [list(row) for row in cursor.fetchall()] if cursor.description else None

    def is_busy(self):
        """Whether the server is running `SLOW`."""
        return self.admin(_BUSY[self.dialect]) != [[0]]

    def server(self, url=None, **settings):
        usual = {"tables": ("employees", "teams", "numbers"), "mask": ("employees.phone",)}
        return driver_for(url or self.url, Database(credential_env="URL", **usual | settings), "/")

    @contextmanager
    def connection(self, **settings):
        with closing(self.server(**settings).connect()) as connection, connection.translated_errors():
            connection.begin()
            yield connection

    def unguarded(self, statement, most=100, **settings):
        with self.connection(**settings) as connection:
            connection.read(statement, (), rows := Rows(most))
            connection.commit()
        return rows

    def schema(self, **settings):
        with self.connection() as connection:
            return read_schema(connection, self.server(**settings))
