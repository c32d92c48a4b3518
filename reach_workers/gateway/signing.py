"""Values that leave the process and must come back unchanged: cookies, the key mirror, sign-in links."""

import hmac
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Any, TypeVar

import msgspec

from reach_workers.ledger import Ledger

T = TypeVar("T")

LINK_PATH = "/sign-in/link"
_LINK_SECONDS = 600


class Signer:
    """What is signed for one `purpose` is worthless for another."""

    def __init__(self, secret_key: str, purpose: str) -> None:
        self._key = hmac.digest(secret_key.encode(), f"reach {purpose}".encode(), "sha256")

    def signature(self, text: str) -> str:
        return hmac.digest(self._key, text.encode(errors="replace"), "sha256").hex()

    def verifies(self, text: str, signature: str) -> bool:
        return hmac.compare_digest(self.signature(text).encode(), signature.encode(errors="replace"))

    def sign(self, value: Any) -> str:
        text = urlsafe_b64encode(msgspec.json.encode(value)).decode().rstrip("=")
        return f"{text}.{self.signature(text)}"

    def read(self, signed: str, kind: type[T]) -> T | None:
        text, _, signature = signed.rpartition(".")
        if not self.verifies(text, signature):
            return None
        return msgspec.json.decode(urlsafe_b64decode(f"{text}=="), type=kind)


class SignInLinks:
    """One-time links that sign in as an admin. Making one takes the secret key.

    Redis holds only a link's signature, so reading or writing Redis gives nobody a link.
    """

    def __init__(self, ledger: Ledger, secret_key: str) -> None:
        self._ledger = ledger
        self._signer = Signer(secret_key, "sign-in link")

    async def make(self, public_url: str, operator: str) -> str:
        code = secrets.token_urlsafe(18)
        await self._ledger.leave_once(self._signer.signature(code), operator, _LINK_SECONDS)
        return f"{public_url.rstrip('/')}{LINK_PATH}?code={code}"

    async def works(self, code: str) -> bool:
        return await self._ledger.holds_once(self._signer.signature(code))

    async def use(self, code: str) -> str | None:
        """Whom it was made for. Of all who try a link, on any gateway, one gets an answer."""
        return await self._ledger.take_once(self._signer.signature(code))
