"""For a worker that starts together with its Redis, and so cannot have seen what that has lost."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.registry.loading import Registry
from reach_workers.settings import Settings

_SQLITE = "sqlite:///"
_QUERIES = ("SELECT content FROM redis_backup", "SELECT 1 FROM budget_amounts LIMIT 1")


class SavedState(NamedTuple):
    """What a keeper has to restore."""

    limits: bool = False  # pauses, overrides, budgets or a team's names, before which no call may start
    names: bool = False  # anyone's, for which calls wait as soon as a team has joined


def saved_state(settings: Settings, registry: Registry) -> SavedState:
    """If it cannot look, only budgets or a team make calls wait: any other fleet may have no keeper."""
    has_budgets = any(agent.budgets for agent in registry.access.agents.values())
    try:
        url = settings.database_url
        return _in_sqlite(Path(url.removeprefix(_SQLITE))) if url.startswith(_SQLITE) else _in_server(url)
    except ConfigError:  # this worker is not given one
        return SavedState(has_budgets or bool(registry.team), names=bool(registry.team))
    except Unavailable:
        return SavedState(has_budgets, names=True)


def _state_of(backup: Sequence[str] | None, budget: object) -> SavedState:
    hashes = json.loads(backup[0]) if backup else {}
    owners = hashes.pop("reach:owners", {})
    return SavedState(bool(budget or hashes or any(owners.values())), bool(owners))


def _in_sqlite(path: Path) -> SavedState:
    """Without the store, whose loading and migrations would slow the first start of every local fleet."""
    address = f"{path.expanduser().absolute().as_uri()}?mode=rw"
    # A file or a table that no keeper has made yet holds nothing.
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
        return _state_of(*(database.execute(query).fetchone() for query in _QUERIES))
    return SavedState()


def _in_server(url: str) -> SavedState:
    from reach_workers.store.database import StoreDatabase, run

    with closing(StoreDatabase(url)) as database, database.read() as connection:
        return _state_of(*(run(connection, query).fetchone() for query in _QUERIES))
