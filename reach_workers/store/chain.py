"""The audit's hash chain: appending to it, verifying it, and removing its oldest rows.

Each row's hash covers the row and the hash before it, and a signed head marks both ends of the chain.

Every hash and every encrypted value starts with a stamp: one byte for the format, and four that name the key.
So a later release can read rows of several formats and keys. FORMAT must rise with any change to what is
hashed, the fields of `AuditRow` included, or to how.
"""

import hmac
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import astuple
from sqlalchemy import Connection, CursorResult, delete, select

from reach_workers.errors import ConfigError, ReachError
from reach_workers.store.database import NEWER, insert_many, run
from reach_workers.store.tables import AuditRow, events, iso_time, new_row

FORMAT = 1
STAMP_BYTES = 5
_HEADER_BYTES = STAMP_BYTES + 16  # and a salt
_pack = msgspec.msgpack.Encoder().encode

HEAD_REPLACED = "head_replaced"
WRONG_KEY = "REACH_SECRET_KEY is not the key that this audit was written with. Set the original key."
_HEAD_COLUMNS = "seq, hash, floor_seq, floor_hash, stamp, signature"

MAX_PROBLEMS = 100

PRUNED_AT_ONCE = 5000  # the write lock is held meanwhile


class Keyring:
    """The two keys that come from the secret key: one signs the chain, and one encrypts arguments."""

    def __init__(self, secret_key: str) -> None:
        secret = secret_key.encode()
        self._signer = blake2b(key=hmac.digest(secret, b"reach audit chain", "sha256"), digest_size=32)
        self._sealing_key = hmac.digest(secret, b"reach audit arguments", "sha256")
        self.stamp = bytes([FORMAT]) + hmac.digest(secret, b"reach audit key id", "sha256")[: STAMP_BYTES - 1]

    def sign(self, prefix: bytes, values: tuple[Any, ...]) -> bytes:
        signer = self._signer.copy()
        signer.update(_pack((prefix, values)))
        return self.stamp + signer.digest()

    def sealer(self) -> Callable[[int, bytes], bytes]:
        """Encrypts for one transaction. The row's number is the nonce, so a value opens in no other row.

        Each transaction has a key of its own: a rolled-back one's numbers are used again.
        """
        header = self.stamp + os.urandom(_HEADER_BYTES - STAMP_BYTES)
        encrypt = self._cipher(header).encrypt
        return lambda seq, plain: header + encrypt(seq.to_bytes(12), plain, None)

    def unseal(self, seq: int, sealed: bytes) -> bytes:
        return self._cipher(sealed[:_HEADER_BYTES]).decrypt(seq.to_bytes(12), sealed[_HEADER_BYTES:], None)

    def _cipher(self, header: bytes) -> AESGCM:
        return AESGCM(hmac.digest(self._sealing_key, header, "sha256"))


class Head(NamedTuple):
    seq: int = 0  # the newest row
    hash: bytes = b""
    floor_seq: int = 0  # the last row that retention removed
    floor_hash: bytes = b""


class StoredHead(NamedTuple):
    head: Head
    signed: bool  # by our key
    other_key: bool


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
                link = sign(link, values)
                yield (*values, link)

        # Lazily, so that PostgreSQL indexes the first rows while later ones are still being hashed.
        insert_many(connection, events, records())
        self.write_head(connection, head._replace(seq=seq, hash=link))

    def read_head(self, connection: Connection) -> StoredHead | None:
        if not (stored := run(connection, f"SELECT {_HEAD_COLUMNS} FROM audit_head").fetchone()):
            return None
        head, (stamp, signature) = Head(*stored[:4]), stored[4:]
        signed = signature == self.keyring.sign(b"head", head)
        foreign = not signed and stamp != self.keyring.stamp
        # A newer keeper may have begun beside this one, which must not take its head for a forgery.
        if foreign and len(stamp) == STAMP_BYTES and stamp[0] > FORMAT:
            raise ConfigError(NEWER)
        return StoredHead(head, signed, other_key=foreign)

    def write_head(self, connection: Connection, head: Head) -> None:
        signed = (*head, self.keyring.stamp, self.keyring.sign(b"head", head))
        run(connection, "DELETE FROM audit_head")
        run(connection, f"INSERT INTO audit_head ({_HEAD_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)", *signed)

    def check_key(self, connection: Connection) -> StoredHead | None:
        stored = self.read_head(connection)
        if stored and stored.other_key:
            raise ConfigError(WRONG_KEY)
        return stored

    def _head_to_extend(self, connection: Connection) -> tuple[Head, list[AuditRow]]:
        """A forged head must not stop the audit, nor be signed silently: a row keeps the evidence."""
        stored = self.check_key(connection)
        newest = run(connection, "SELECT seq, hash FROM audit_events ORDER BY seq DESC LIMIT 1").fetchone()
        seq, link = newest or (0, b"")
        if stored is None and newest is None:
            return Head(), []
        if stored and stored.signed and stored.head.seq >= seq:
            return stored.head, []
        head = stored.head if stored else Head()
        return head._replace(seq=seq, hash=link), [new_row(HEAD_REPLACED, None, {})]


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
        walk.finish(head_is_signed=stored.signed if stored else not walk.count)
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
        self._sign = chain.keyring.sign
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
            expected = self._sign(link, tuple(values))
            if expected == stored:
                self.intact += 1
                self._links = (stored,)
                if values[2] == HEAD_REPLACED:
                    self._report(seq, "head", f"The signed head was forged or removed before row {seq}.")
                return
        # Either the row or only its hash was changed; the next row is innocent if it follows from one.
        self._links = (stored, expected)
        self._report(seq, "changed", f"Row {seq} was edited, or it or the row before it was moved.")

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
    if not stored or not stored.signed:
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
            intact = chain.keyring.sign(link, row[:-1]) == row.hash
            if not intact and seq == head.floor_seq:
                raise ReachError(
                    f"Retention stops at row {seq + 1}, a broken link. Run `reach audit verify`."
                )
            if not intact or row.at >= before_ms:
                break
            seq, link = row.seq, row.hash
    return head._replace(floor_seq=seq, floor_hash=link)
