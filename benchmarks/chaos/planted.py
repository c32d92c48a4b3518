"""Secrets that the run plants, an upstream whose users' tokens expire, and the search for leaks."""

import base64
import json
import secrets
import time
from urllib.parse import parse_qsl

from tests.support.upstream import Upstream, _Handler

# Every secret holds this, so that one search finds them all. It looks like no known kind of token.
MARK = "plantedinthisrun"
# Longer than the ten seconds for which the fleet takes a refused token for a revoked one.
TOKEN_SECONDS = 12


def _forms():
    """Plain, which is also its JSON and its URL form, and in base64 at each of the three offsets."""
    yield MARK.encode()
    for offset in range(3):
        yield base64.b64encode(b"x" * offset + MARK.encode())[4:-4]


_FORMS = list(_forms())


def new_secret(owner, expires=0):
    return f"{MARK}.{owner}.{expires:.0f}.{secrets.token_hex(8)}"


def owner_of(headers):
    """Of the bearer token among a request's headers."""
    token = {name.lower(): value for name, value in headers.items()}.get("authorization")
    return token and token.split(".")[1]


def leaks(place, content):
    content = content if isinstance(content, bytes) else str(content).encode()
    for form in _FORMS:
        if (at := content.find(form)) >= 0:
            yield f"{place}: {content[max(0, at - 80) : at + 60]}"


def leaks_in_files(paths):
    for path in paths:
        try:
            yield from leaks(path, path.read_bytes())
        except (FileNotFoundError, IsADirectoryError):  # Redis replaces its files as it goes
            continue


class UpstreamWithTokens(Upstream):
    """Also an authorization server. A request with an expired token does nothing, and is not in `log`."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _TokenHandler
        self.refreshes = 0


class _TokenHandler(_Handler):
    def respond(self):
        expires = int(self.headers.get("Authorization", "..0").split(".")[2]) if self.path != "/token" else 0
        if self.path == "/token":
            user = dict(parse_qsl(self._body().decode()))["refresh_token"].split(".")[1]
            self.server.refreshes += 1
            token = new_secret(user, time.time() + TOKEN_SECONDS + 1)
            answer = {"access_token": token, "token_type": "Bearer", "expires_in": TOKEN_SECONDS}
            self.answer(200, {}, json.dumps(answer).encode())
        elif 0 < expires < time.time():
            self._body()
            self.answer(401, {}, json.dumps({"expired": self.headers["Authorization"]}).encode())
        else:
            super().respond()

    do_GET = do_POST = respond

    def _body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))
