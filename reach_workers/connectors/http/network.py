"""How a sandbox connects. Every HTTP client in it takes its timeouts, proxy and TLS settings from here."""

import ssl
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any
from urllib.parse import urlsplit

from reach_workers.catalog.definitions import ClientCertificate
from reach_workers.errors import ConfigError
from reach_workers.proxies import proxy_for

CONNECT_SECONDS = 5
# Less than servers wait (gunicorn: 2 s), since the fate of a write on a closing connection is unknown.
KEEP_ALIVE_SECONDS = 1.5


class TransportError(Exception):
    """There is no whole response. Unless `sent`, no byte of the request has left."""

    def __init__(self, message: str, *, sent: bool, timed_out: bool = False) -> None:
        super().__init__(message)
        self.sent, self.timed_out = sent, timed_out


def httpx_options(url: str, certificate: str = "") -> dict[str, Any]:
    """For an httpx or httpx2 client or transport that talks to the origin of `url`."""
    return {"verify": tls_context(url, certificate), "proxy": proxy_for(url), "trust_env": False}


def tls_context(url: str, certificate: str = "") -> ssl.SSLContext:
    """Reading the certificate authorities is slow, so a client without TLS gets one that trusts none."""
    secure = any(urlsplit(each).scheme == "https" for each in (url, proxy_for(url) or ""))
    return _verifying_context(certificate) if secure else _unused_context()


def client_certificate(aliases: ClientCertificate | None, secrets: Mapping[str, str]) -> str:
    """The certificate and its key as one PEM text, or "". Raises `ConfigError` if they cannot be used."""
    if not aliases:
        return ""
    certificate = "\n".join(secrets[alias] for alias in aliases.secrets)
    try:
        _verifying_context(certificate)
    except ssl.SSLError:
        raise ConfigError(
            f"The client certificate in {' and '.join(aliases.secrets)} cannot be used. "
            "It must be a PEM certificate with its own private key, which has no passphrase."
        ) from None
    return certificate


@lru_cache(8)
def _verifying_context(certificate: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if certificate:
        from tempfile import NamedTemporaryFile

        # OpenSSL takes a key only from a file. This one is in the sandbox's private folder.
        with NamedTemporaryFile("w", encoding="utf-8") as file:
            print(certificate, file=file, flush=True)
            context.load_cert_chain(file.name, password="")  # or it would ask a terminal for one
    return context


@cache
def _unused_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
