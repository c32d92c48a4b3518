"""An OIDC issuer's signing keys."""

import asyncio
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import jwt
import msgspec

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.logs import warn

_FRESH_SECONDS = 300
_STALE_SECONDS = 86_400  # how long known keys outlast an issuer that is away
_REFETCH_SECONDS = 2  # anyone can send a token that names an unknown key
_MOST_BYTES = 1 << 20

Jwk = dict[str, Any]


class _Discovery(msgspec.Struct):
    issuer: str
    jwks_uri: str
    authorization_endpoint: str = ""
    token_endpoint: str = ""


class _KeySet(msgspec.Struct):
    keys: list[Jwk]


class Issuer:
    def __init__(self, url: str) -> None:
        if not _is_protected(url):
            raise ConfigError("REACH_OIDC_ISSUER must be an https:// URL (http:// only for this machine).")
        self.name = url  # as the issuer itself spells it, once it has been asked
        self._url = url.rstrip("/")
        self._keys: list[Jwk] = []
        self._endpoints = "", ""
        self._fetched_at = self._tried_at = float("-inf")
        self._fetch: asyncio.Task[None] | None = None

    async def keys(self, key_id: str | None, algorithm: str) -> list[jwt.PyJWK]:
        """Those that may have signed a token with this header."""
        age = time.monotonic() - self._fetched_at
        overdue = age > _STALE_SECONDS or time.monotonic() - self._tried_at > _FRESH_SECONDS
        if overdue or not self._named(key_id):
            await asyncio.shield(self._refresh())
        elif age > _FRESH_SECONDS:
            self._refresh()  # the last try failed, so nobody waits for this one
        if time.monotonic() - self._fetched_at > _STALE_SECONDS:
            raise Unavailable("The gateway cannot check tokens: it could not get their issuer's keys.")
        return [key for each in self._named(key_id) if (key := _usable(each, algorithm))]

    async def endpoints(self) -> tuple[str, str]:
        """Where a browser signs in, and where its code is exchanged for tokens."""
        if time.monotonic() - self._fetched_at > _FRESH_SECONDS:
            await asyncio.shield(self._refresh())
        if not all(map(_is_protected, self._endpoints)):
            raise Unavailable("The token issuer is away, or names no https:// endpoints for signing in.")
        return self._endpoints

    def _named(self, key_id: str | None) -> list[Jwk]:
        return [key for key in self._keys if key_id in (None, key.get("kid"))]

    def _refresh(self) -> asyncio.Task[None]:
        if not self._fetch or self._fetch.done():
            self._fetch = asyncio.create_task(self._fetch_keys())
        return self._fetch

    async def _fetch_keys(self) -> None:
        import aiohttp

        # Waiting for its turn, rather than refusing, lets the first token after a rotation through.
        await asyncio.sleep(max(0, self._tried_at + _REFETCH_SECONDS - time.monotonic()))
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(5), trust_env=True) as http:
                found = await fetch(http, f"{self._url}/.well-known/openid-configuration", _Discovery)
                if found.issuer.rstrip("/") != self._url:
                    raise ValueError(f"it calls itself {found.issuer!r}")
                self._keys = (await fetch(http, found.jwks_uri, _KeySet)).keys
                self._endpoints = found.authorization_endpoint, found.token_endpoint
                self.name, self._fetched_at = found.issuer, time.monotonic()
        except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError) as error:
            warn("issuer_unavailable", f"Cannot get the keys of {self._url}: {str(error) or 'no answer'}")
        self._tried_at = time.monotonic()


async def fetch(
    http: Any, url: str, kind: type, form: dict[str, str] | None = None, headers: dict[str, str] | None = None
) -> Any:
    if not _is_protected(url):
        raise ValueError(f"{url!r} is not an https:// URL")
    options = {"data": form, "headers": headers, "allow_redirects": False, "raise_for_status": True}
    async with http.request("POST" if form else "GET", url, **options) as response:
        try:
            await response.content.readexactly(_MOST_BYTES)
        except asyncio.IncompleteReadError as whole:
            return msgspec.json.decode(whole.partial, type=kind)
    raise ValueError(f"{url} is larger than 1 MiB")


def _usable(key: Jwk, algorithm: str) -> jwt.PyJWK | None:
    if key.get("use", "sig") == "sig" and key.get("alg", algorithm) == algorithm:
        with suppress(jwt.PyJWTError, ValueError, TypeError):
            found = jwt.PyJWK(key, algorithm)
            found.Algorithm.prepare_key(found.key)  # only this notices a key on another curve
            return found
    return None


def _is_protected(url: str) -> bool:
    parts = urlsplit(url)
    local = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "localhost", "::1")
    return local or (parts.scheme == "https" and bool(parts.hostname))
