"""The audit's hash chain: appending to it, verifying it, and removing its oldest rows.

Each row's hash covers the row and the hash before it, and a signed head marks both ends of the chain.

When the secret key is replaced, the chain goes on under the new one. It never returns to a key that it has
left, so whoever has an old key cannot add to it unnoticed.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import astuple
from sqlalchemy import Connection, CursorResult, delete, select

from reach_workers.errors import ConfigError, ReachError
from reach_workers.store.database import NEWER, insert_many, run
from reach_workers.store.keyring import FORMAT, STAMP_BYTES, Keyring, stamp_of
from reach_workers.store.tables import AuditRow, events, hashed, iso_time, json_value, new_row

HEAD_REPLACED = "head_replaced"
KEY_ROTATED = "secret_key_rotated"
WRONG_KEY = (
    "REACH_SECRET_KEY is not the key that this audit was written with. Set that key or, to replace it, "
    "put it in REACH_OLD_SECRET_KEYS."
)
_LEFT_KEY = "This audit has replaced the key in REACH_SECRET_KEY, and cannot return to it. Use a newer key."
_HEAD_COLUMNS = "seq, hash, floor_seq, floor_hash, stamp, signature"
# The second condition lets the index of rare events apply.
_ROTATIONS = f"SELECT detail FROM audit_events WHERE event = '{KEY_ROTATED}' AND event != 'finished'"
_DETAIL = AuditRow.__struct_fields__.index("detail")

MAX_PROBLEMS = 100

PRUNED_AT_ONCE = 5000  # the write lock is held meanwhile


class Head(NamedTuple):
    seq: int = 0  # the newest row
    hash: bytes = b""
    floor_seq: int = 0  # the last row that retention removed
    floor_hash: bytes = b""


class StoredHead(NamedTuple):
    head: Head
    signed: bool  # by one of our keys
    other_key: bool
    stamp: bytes


class Chain:
    def __init__(self, keyring: Keyring) -> None:
        self.keyring = keyring

    def append(self, connection: Connection, rows: Iterable[AuditRow]) -> None:
        """Number and encrypt `rows` in place, and insert them, in a transaction that holds the write lock."""
        head, warnings = self._head_to_extend(connection)
        seq, link = head.seq, head.hash
        seal, sign = self.keyring.sealer(), self.keyring.sign

        def records() -> Iterator[tuple[Any, ...]]:
            nonlocal seq, link
            for row in (*warnings, *rows):
                row.seq = seq = seq + 1
                row.sealed = row.sealed and seal(seq, row.sealed)
                values = astuple(row)
                link = sign(link, hashed(values))
                yield (*values, link)

        # Lazily, so that PostgreSQL indexes the first rows while later ones are still being hashed.
        insert_many(connection, events, records())
        self.write_head(connection, head._replace(seq=seq, hash=link))

    def read_head(self, connection: Connection) -> StoredHead | None:
        if not (stored := run(connection, f"SELECT {_HEAD_COLUMNS} FROM audit_head").fetchone()):
            return None
        head, (stamp, signature) = Head(*stored[:4]), stored[4:]
        signed = signature == self.keyring.sign(b"head", head, like=signature)
        foreign = not signed and not self.keyring.knows(stamp)
        # A newer keeper may have begun beside this one, which must not take its head for a forgery.
        if foreign and len(stamp) == STAMP_BYTES and stamp[0] > FORMAT:
            raise ConfigError(NEWER)
        return StoredHead(head, signed, foreign, stamp_of(signature) if signed else self.keyring.stamp)

    def write_head(self, connection: Connection, head: Head) -> None:
        signed = (*head, self.keyring.stamp, self.keyring.sign(b"head", head))
        run(connection, "DELETE FROM audit_head")
        run(connection, f"INSERT INTO audit_head ({_HEAD_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)", *signed)

    def check_key(self, connection: Connection) -> StoredHead | None:
        stored = self.read_head(connection)
        if stored and stored.other_key:
            raise ConfigError(WRONG_KEY)
        if stored and stored.stamp != self.keyring.stamp:
            rotations = run(connection, _ROTATIONS).fetchall()
            if self.keyring.stamp in (_previous_key(detail) for (detail,) in rotations):
                raise ConfigError(_LEFT_KEY)
        return stored

    def _head_to_extend(self, connection: Connection) -> tuple[Head, list[AuditRow]]:
        """A forged head must not stop the audit, nor be signed silently: a row keeps the evidence."""
        stored = self.check_key(connection)
        newest = run(connection, "SELECT seq, hash FROM audit_events ORDER BY seq DESC LIMIT 1").fetchone()
        seq, link = newest or (0, b"")
        if stored is None and newest is None:
            return Head(), []
        if stored and stored.signed and stored.head.seq >= seq:
            if stored.stamp == self.keyring.stamp:
                return stored.head, []
            return stored.head, [new_row(KEY_ROTATED, None, {"previous": stored.stamp.hex()})]
        head = stored.head if stored else Head()
        return head._replace(seq=seq, hash=link), [new_row(HEAD_REPLACED, None, {})]


def _previous_key(detail: str) -> bytes | None:
    """The stamp that a row of `KEY_ROTATED` names."""
    match json_value(detail or ""):
        case {"previous": str(stamp)} if re.fullmatch("([0-9a-f]{2})+", stamp):
            return bytes.fromhex(stamp)
    return None


def rows_in_order(connection: Connection) -> CursorResult[Any]:
    """Fetched a few at a time, since one row may hold megabytes."""
    return connection.execute(select(events).order_by(events.c.seq).execution_options(yield_per=50))


def verify(connection: Connection, chain: Chain, anchor: str | None) -> dict[str, Any]:
    """Walks the whole chain. An anchor is the row and hash that an earlier check printed."""
    stored = chain.read_head(connection)
    head = stored.head if stored else Head()
    walk = _ChainCheck(chain, head, _parse_anchor(anchor) if anchor is not None else None)
    with rows_in_order(connection) as rows:
        for row in rows:
            walk.step(row)
    if stored and stored.other_key and not walk.intact:
        walk.problems = [{"row": None, "kind": "wrong_key", "message": WRONG_KEY}]
    else:
        walk.finish(stored.signed and stored.stamp not in walk.left_keys if stored else not walk.count)
    ok = not walk.problems
    new_anchor = f"{head.seq}:{head.hash.hex()}" if ok and head.seq else None
    return {"ok": ok, "rows": walk.count, "anchor": new_anchor, "problems": walk.problems}


def _parse_anchor(anchor: str) -> tuple[int, bytes]:
    match = re.fullmatch(r"([0-9]{1,18}):([0-9a-f]{74})", anchor.strip().lower())
    if not match:
        raise ReachError("An anchor is ROW:HASH, exactly as `reach audit verify` printed it.")
    return int(match[1]), bytes.fromhex(match[2])


class _ChainCheck:
    """Takes the rows in order, and collects those that break the chain."""

    def __init__(self, chain: Chain, head: Head, anchor: tuple[int, bytes] | None) -> None:
        self._keyring = chain.keyring
        self._stamp: bytes | None = None  # of the last intact row
        self.left_keys: set[bytes] = set()
        self._head = head
        self._anchor = anchor
        self._anchored_hash = head.floor_hash if anchor and anchor[0] == head.floor_seq else None
        self._seq = head.floor_seq
        self._links: tuple[bytes, ...] = (head.floor_hash,)
        self.count = self.intact = 0
        self.problems: list[dict[str, Any]] = []

    def step(self, row: Sequence[Any]) -> None:
        seq, values, stored = row[0], row[:-1], row[-1]
        self.count += 1
        if self._anchor and seq == self._anchor[0]:
            self._anchored_hash = stored
        if seq <= self._head.floor_seq:
            self._report(seq, "added", f"Row {seq} was added before the start of the chain.")
            return
        if seq > self._seq + 1:
            self._report_gap(seq - 1)
            self._links = (stored,)
        else:
            self._check(seq, values, stored)
        self._seq = seq

    def _check(self, seq: int, values: Sequence[Any], stored: bytes) -> None:
        for link in self._links:
            expected = self._keyring.sign(link, hashed(values), like=stored)
            if expected == stored:
                self.intact += 1
                self._links = (stored,)
                self._check_key(seq, stamp_of(stored))
                if values[2] == KEY_ROTATED:
                    self._check_rotation(seq, _previous_key(values[_DETAIL]))
                if values[2] == HEAD_REPLACED:
                    self._report(seq, "head", f"The signed head was forged or removed before row {seq}.")
                return
        # Either the row or only its hash was changed; the next row is innocent if it follows from one.
        self._links = (stored, expected)
        self._report(seq, "changed", f"Row {seq} was edited, or it or the row before it was moved.")

    def _check_key(self, seq: int, stamp: bytes) -> None:
        if stamp in self.left_keys:
            self._report(seq, "added", f"Row {seq} was signed with a key that had been replaced by then.")
        elif stamp != self._stamp:
            self.left_keys |= {self._stamp} if self._stamp else set()
            self._stamp = stamp

    def _check_rotation(self, seq: int, previous: bytes | None) -> None:
        """Without the earlier key, every row before this one has looked edited."""
        if previous and not self._keyring.knows(previous) and seq > self._head.floor_seq + 1:
            message = f"The rows before row {seq} need an earlier key. Add it to REACH_OLD_SECRET_KEYS."
            self.problems = [{"row": seq, "kind": "wrong_key", "message": message}]

    def finish(self, head_is_signed: bool) -> None:
        head = self._head
        if not head_is_signed:
            self._report(None, "head", "The signed head was forged or removed: rows may be missing.")
        elif self._seq < head.seq:
            self._report_gap(head.seq)
        elif self._seq > head.seq or head.hash not in self._links:
            self._report(self._seq, "head", f"Row {self._seq} is not the row that the signed head names.")
        if self._anchor and self._anchored_hash != self._anchor[1]:
            self._report_anchor(self._anchor[0])

    def _report_anchor(self, seq: int) -> None:
        if seq < self._head.floor_seq:
            self._report(seq, "anchor", f"Retention has removed row {seq}, the anchor. Use a newer anchor.")
        elif self._anchored_hash is None:
            self._report(seq, "anchor", f"Row {seq}, the anchor, was removed.")
        else:
            self._report(seq, "anchor", f"Row {seq} does not match the anchor: the chain was rewritten.")

    def _report_gap(self, last: int) -> None:
        first = self._seq + 1
        which = f"Row {first} was" if first == last else f"Rows {first} to {last} were"
        self._report(first, "removed", f"{which} removed.")

    def _report(self, seq: int | None, kind: str, message: str) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append({"row": seq, "kind": kind, "message": message})


def prune(connection: Connection, chain: Chain, before_ms: int) -> int:
    """Removes some of the oldest rows, and moves the signed start of the chain past them."""
    stored = chain.check_key(connection)
    # A new key signs its first head in `append`, which records the change.
    if not stored or not stored.signed or stored.stamp != chain.keyring.stamp:
        return 0
    head = _raise_floor(connection, chain, stored.head, before_ms)
    count = head.floor_seq - stored.head.floor_seq
    if count:
        connection.execute(delete(events).where(events.c.seq <= head.floor_seq))
        chain.write_head(connection, head)
        detail = {"rows": count, "through": head.floor_seq, "before": iso_time(before_ms)}
        chain.append(connection, [new_row("audit_pruned", None, detail)])
    return count


def _raise_floor(connection: Connection, chain: Chain, head: Head, before_ms: int) -> Head:
    """Only intact rows go: otherwise backdating a row would have retention destroy the evidence."""
    seq, link = head.floor_seq, head.floor_hash
    with rows_in_order(connection) as rows:
        for row in islice(rows, PRUNED_AT_ONCE):
            intact = chain.keyring.sign(link, hashed(row[:-1]), like=row.hash) == row.hash
            if not intact and seq == head.floor_seq:
                raise ReachError(
                    f"Retention stops at row {seq + 1}, a broken link. Run `reach audit verify`."
                )
            if not intact or row.at >= before_ms:
                break
            seq, link = row.seq, row.hash
    return head._replace(floor_seq=seq, floor_hash=link)
