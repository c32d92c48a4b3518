"""Transactions on reused connections, each in a thread, and stopped on the server when cancelled."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from reach_workers.connectors.sql.errors import Rejected, Stopped, Unreachable
from reach_workers.connectors.sql.servers import Connection, Server
from reach_workers.sandbox.connector import Failed

T = TypeVar("T")

_MOST_CONNECTIONS = 32
_LATE_SECONDS = 1  # past the server's own limit, which MySQL does not apply to writes
_INTERRUPT_AGAIN_SECONDS = 0.1


class Transaction:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.connection: Connection
        self.reusable = True
        self.stopping = False
        self._in_use = False
        self._lock = threading.Lock()  # an interruption must not reach the connection's next user

    def begin(self, connection: Connection) -> None:
        try:
            with connection.translating():
                connection.begin()
        except Failed:
            _close(connection)
            raise
        self.connection, self._in_use = connection, True

    def run(self, work: Callable[["Transaction"], T]) -> T:
        try:
            with self.connection.translating():
                self.go_on()
                value = work(self)
                self.go_on()
        except Failed as failed:
            if not self._undo() and self.server.database.writes:
                _in_doubt(failed)
            raise
        except BaseException:
            self.reusable = False
            raise
        self._commit() if self.server.database.writes else self._undo()
        return value

    def go_on(self) -> None:
        if self.stopping:
            raise Stopped(self.server.database.timeout_seconds)

    def _undo(self) -> bool:
        if self.reusable:
            with suppress(*self.connection.errors):
                return self.connection.rollback()
        self.reusable = False
        return self.server.atomic

    def _commit(self) -> None:
        try:
            with self.connection.translating():
                self.connection.commit()
        except Failed as failed:
            # Only a refusal, such as by a deferred constraint, says that nothing was kept.
            if not self._undo() or not isinstance(failed, Rejected) or isinstance(failed, Stopped):
                _in_doubt(failed)
            raise

    def interrupt(self) -> None:
        self.stopping = True
        with self._lock:
            if self._in_use:
                with suppress(*self.connection.errors, OSError):
                    self.connection.interrupt()

    def release(self) -> bool:
        """Whether the connection can serve another transaction."""
        with self._lock:
            self._in_use = False
            return self.reusable and not self.stopping


def _in_doubt(failed: Failed) -> None:
    outcome = failed.outcome
    assert outcome.error
    message = (
        f"{outcome.error.message.rstrip('.')}. The change may have been kept: check before you repeat it."
    )
    outcome.executed, outcome.error = "unknown", replace(outcome.error, message=message, retryable=False)


def _close(connection: Connection) -> None:
    with suppress(*connection.errors):
        connection.close()


class Pool:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[Connection] = []
        self._threads = ThreadPoolExecutor(_MOST_CONNECTIONS)

    async def run(self, work: Callable[[Transaction], T]) -> T:
        """When cancelled, it still ends as the work did: a commit that got through is a success."""
        transaction = Transaction(self._server)
        running = asyncio.wrap_future(self._threads.submit(self._transact, transaction, work))
        with suppress(asyncio.CancelledError):
            await asyncio.wait([running], timeout=self._patience())
        while not running.done():
            # Again and again, since one that arrives between two statements stops nothing.
            await asyncio.to_thread(transaction.interrupt)
            await asyncio.wait([running], timeout=_INTERRUPT_AGAIN_SECONDS)
        return running.result()

    def _patience(self) -> float | None:
        database = self._server.database
        return (
            database.timeout_seconds + _LATE_SECONDS if database.writes and not self._server.atomic else None
        )

    def _transact(self, transaction: Transaction, work: Callable[[Transaction], T]) -> T:
        self._begin(transaction)
        try:
            return transaction.run(work)
        finally:
            if transaction.release():
                self._idle.append(transaction.connection)
            else:
                _close(transaction.connection)

    def _begin(self, transaction: Transaction) -> None:
        # The server may have dropped an idle connection, which says nothing about its health now.
        with suppress(IndexError):
            while True:
                with suppress(Unreachable):
                    return transaction.begin(self._idle.pop())
        return transaction.begin(self._server.connect())
