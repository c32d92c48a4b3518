"""Refreshing a connection's tokens, once for the whole fleet. It blocks.

Providers that rotate refresh tokens end the grant when one is used twice. So a worker first takes a lease on
the connection's row, and the others wait for what it stores. This runs in a thread, which nothing cancels:
an answer that is dropped would be the only copy of the next refresh token.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from reach_workers.catalog.connections import AccountProvider
from reach_workers.connections import oauth
from reach_workers.errors import Unavailable
from reach_workers.store.connections import Connection, ConnectionStore, Tokens

_LEASE_MS = 6000
_RENEW_LEASE_SECONDS = 1
_POLL_SECONDS = 0.1
_STORE_SECONDS = 60


def refreshed(store: ConnectionStore, provider: AccountProvider, stale: Connection) -> Connection | None:
    """The connection once its tokens have changed; None if it was revoked. Raises `ProviderError`."""
    while True:
        claimed, current = store.claim_refresh(stale, _LEASE_MS)
        if claimed:
            break
        if not current or current.tokens != stale.tokens:
            return current
        time.sleep(_POLL_SECONDS)
    assert stale.client
    tokens = stale.tokens
    with _keeping_lease(store, stale):
        try:
            tokens = oauth.refresh(provider, stale.client, stale.tokens)
        except oauth.ProviderError as error:
            if not _has_ended(error, stale):
                raise
            tokens = Tokens()
        finally:
            current = _store(store, stale, tokens)
    if not current:
        oauth.revoke(provider, stale.client, tokens)  # it was revoked with the tokens that these replace
    return current


def _has_ended(error: oauth.ProviderError, stale: Connection) -> bool:
    """A wrong client secret is the operator's to mend, and must not cost everyone their connection."""
    registered = stale.client and stale.client.method
    return error.code == "invalid_grant" or (bool(registered) and error.code == "invalid_client")


def _store(store: ConnectionStore, stale: Connection, tokens: Tokens) -> Connection | None:
    deadline = time.monotonic() + _STORE_SECONDS
    while time.monotonic() < deadline:
        with suppress(Unavailable):
            return store.end_refresh(stale, tokens)
        time.sleep(_POLL_SECONDS)
    return store.end_refresh(stale, tokens)


@contextmanager
def _keeping_lease(store: ConnectionStore, stale: Connection) -> Iterator[None]:
    done = threading.Event()

    def renew() -> None:
        while not done.wait(_RENEW_LEASE_SECONDS):
            with suppress(Unavailable):
                store.extend_refresh(stale, _LEASE_MS)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()
