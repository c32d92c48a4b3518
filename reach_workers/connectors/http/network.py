"""How a sandbox connects. Every HTTP client in it takes its timeouts and its TLS settings from here.

That makes this the place for anything that applies to all of them, such as a proxy or a client certificate.
"""

import ssl
from functools import cache

CONNECT_SECONDS = 5
# Less than servers wait (gunicorn: 2 s), since the fate of a write on a closing connection is unknown.
KEEP_ALIVE_SECONDS = 1.5


class TransportError(Exception):
    """There is no whole response. Unless `sent`, no byte of the request has left."""

    def __init__(self, message: str, *, sent: bool, timed_out: bool = False) -> None:
        super().__init__(message)
        self.sent, self.timed_out = sent, timed_out


@cache
def tls_context(scheme: str) -> ssl.SSLContext:
    """Reading the certificate authorities is slow, so a client of plain `http` gets one that trusts none."""
    return ssl.create_default_context() if scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
