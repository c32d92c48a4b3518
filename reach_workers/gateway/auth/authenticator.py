"""The one place where a credential is checked."""

from collections.abc import Awaitable

from reach_workers.gateway.auth.keys import KeyIndex
from reach_workers.gateway.auth.tokens import TokenVerifier
from reach_workers.gateway.auth.who import Identity, Unauthenticated


class Authenticator:
    """Raises `Unauthenticated`, or `Unavailable` when there is no way to tell."""

    def __init__(self, keys: KeyIndex, tokens: TokenVerifier | None) -> None:
        self.keys = keys
        self.tokens = tokens

    def identify(self, credential: str) -> Awaitable[Identity]:
        if self.tokens and "." in credential:
            return self.tokens.identify(credential)
        return self.keys.identify(credential)

    def from_headers(self, headers: dict[bytes, bytes]) -> Awaitable[Identity]:
        return self.identify(bearer(headers))


def bearer(headers: dict[bytes, bytes]) -> str:
    words = headers.get(b"authorization", b"").split()
    if len(words) != 2 or words[0].lower() != b"bearer":
        raise Unauthenticated("Send a key or token in the header `Authorization: Bearer ...`.")
    return words[1].decode("latin-1")
