"""Importing aiohttp reads the certificate authorities twice, a quarter of a sandbox's start. Once will do."""

import os
import sys
from functools import cache


def import_aiohttp() -> None:
    """Until `load` is called, it may trust fewer authorities than the system does, and never more."""
    if "aiohttp" in sys.modules:
        return
    given = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    try:
        import aiohttp  # noqa: F401
    finally:
        del os.environ["SSL_CERT_FILE"]
        os.environ.update({} if given is None else {"SSL_CERT_FILE": given})


@cache
def load() -> None:
    from aiohttp.connector import _SSL_CONTEXT_VERIFIED

    _SSL_CONTEXT_VERIFIED.load_default_certs()
