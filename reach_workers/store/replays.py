"""What `reach replay` needs of the audit: failed calls, their real arguments, and who has sent them again."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag
from sqlalchemy import Connection, select

from reach_workers.store.chain import Chain
from reach_workers.store.database import StoreDatabase
from reach_workers.store.tables import events, json_value, new_row

EVENT = "call_replayed"

Row = dict[str, Any]

_c = events.c
_PAGE = 500
_OF_THE_CALL = ("call_id", "trace_id", "agent_id", "user_id", "tool_name", "team", "caller_team")


class EndedCall(NamedTuple):
    seq: int
    at: int
    call_id: str
    req_id: str | None
    succeeded: bool
    may_have_run: bool
    fingerprint: bytes  # of its arguments


class ReplayStore:
    """The caller has checked that an admin asks."""

    def __init__(self, database: StoreDatabase, chain: Chain) -> None:
        self._database, self._chain = database, chain

    def arguments(self, call_id: str) -> Any:
        """As they were recorded, unmasked. None if they were not kept, or cannot be decrypted."""
        query = select(_c.seq, _c.sealed).where(_c.call_id == call_id, _c.sealed.is_not(None))
        with self._database.read() as connection:
            row = max(connection.execute(query), key=lambda each: each.seq, default=None)
        return row and self._unsealed(row.seq, row.sealed)

    def ended_like(self, call: Row, since: int, after: int) -> Iterator[EndedCall]:
        """The same caller's calls of the same tool that have ended since then, past the row `after`."""
        same = (_c[name] == call[name] for name in ("tool_name", "agent_id", "user_id"))
        columns = (_c.seq, _c.at, _c.call_id, _c.req_id, _c.status, _c.executed, _c.sealed)
        query = select(*columns).where(*same, _c.event == "finished", _c.at >= since, _c.seq > after)
        with self._database.read() as connection:
            for row in connection.execute(query).yield_per(_PAGE):
                arguments = row.sealed and self._unsealed(row.seq, row.sealed)
                outcome = row.status == "success", row.executed != "no"
                yield EndedCall(row.seq, row.at, row.call_id, row.req_id, *outcome, fingerprint(arguments))

    def replays_of(self, call_id: str) -> list[Row]:
        """Each time that the call was sent again, oldest first: `actor`, and the new call's `id`."""
        with self._database.read() as connection:
            return _replays_of(connection, call_id)

    def record(self, call: Row, admin: str, new_id: str, earlier: int) -> bool:
        """Commits the replay before it is sent. False if another has come since the `earlier` ones."""
        with self._database.write() as connection:
            self._chain.check_key(connection)
            if len(_replays_of(connection, call["call_id"])) != earlier:
                return False
            row = new_row(
                EVENT, admin, {"replayed_as": new_id}, **{name: call[name] for name in _OF_THE_CALL}
            )
            self._chain.append(connection, [row])
        return True

    def _unsealed(self, seq: int, sealed: bytes) -> Any:
        try:
            return json_value(self._chain.keyring.unseal(seq, sealed))
        except InvalidTag:
            return None


def fingerprint(arguments: Any) -> bytes:
    return hashlib.sha256(msgspec.json.encode(arguments, order="sorted")).digest()


def _replays_of(connection: Connection, call_id: str) -> list[Row]:
    rows = connection.execute(select(_c.seq, _c.event, _c.actor, _c.detail).where(_c.call_id == call_id))
    replays = sorted((row for row in rows if row.event == EVENT), key=lambda row: row.seq)
    return [{"actor": row.actor, "id": json_value(row.detail)["replayed_as"]} for row in replays]
