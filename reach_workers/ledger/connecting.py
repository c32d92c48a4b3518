"""Calls that wait for their user to connect an account; see `lua/connections.lua`."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from reach_workers.ledger.encoding import ConnectRequest, digest_of
from reach_workers.ledger.operations import Ledger


class ConnectingCall(Struct, array_like=True):
    tool: str
    connect: ConnectRequest


def connection_key(upstream: str, user: str) -> str:
    return digest_of([upstream, user])


class ConnectingCalls:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def waiting(self, upstream: str, user: str) -> list[ConnectingCall]:
        packed = await self._ledger.operate("connecting", key=connection_key(upstream, user))
        return [msgspec.msgpack.decode(each, type=ConnectingCall) for each in packed]

    async def resume(self, upstream: str, user: str, agents: Iterable[str]) -> None:
        """Lets the calls go on whose agents are all among these."""
        await self._ledger.operate("connected", key=connection_key(upstream, user), agents=list(agents))

    async def decline(self, upstream: str, user: str, agents: Iterable[str]) -> None:
        """Rejects the calls whose agents are all among these."""
        key, reason = connection_key(upstream, user), f"{user} chose not to connect {upstream}."
        await self._ledger.operate("connected", key=key, agents=list(agents), declined=reason)
