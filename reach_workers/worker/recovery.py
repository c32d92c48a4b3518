"""For a worker that starts together with its Redis, and so cannot have seen what that has lost."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.settings import Settings

_SQLITE = "sqlite:///"
_SAVED = ("SELECT 1 FROM redis_backup WHERE content <> '{}'", "SELECT 1 FROM budget_amounts LIMIT 1")


def has_saved_state(settings: Settings, if_unreachable: bool) -> bool:
    """Whether a keeper has pauses, overrides or budgets to restore, before which no call may start."""
    try:
        url = settings.database_url
        return _in_sqlite(Path(url.removeprefix(_SQLITE))) if url.startswith(_SQLITE) else _in_server(url)
    except ConfigError:  # a team's worker has no database
        return False
    except Unavailable:
        return if_unreachable


def _in_sqlite(path: Path) -> bool:
    """Without the store, whose loading and migrations would slow the first start of every local fleet."""
    address = f"{path.expanduser().absolute().as_uri()}?mode=rw"
    # A file or a table that no keeper has made yet holds nothing.
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
        return any(database.execute(query).fetchone() for query in _SAVED)
    return False


def _in_server(url: str) -> bool:
    from reach_workers.store.database import StoreDatabase, run

    with closing(StoreDatabase(url)) as database, database.read() as connection:
        return any(run(connection, query).fetchone() for query in _SAVED)
