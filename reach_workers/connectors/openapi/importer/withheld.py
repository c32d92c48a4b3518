"""The parameters that are not a model's to fill: credentials, and what the request itself decides."""

import re
from urllib.parse import parse_qsl

from reach_workers.connectors.http.spec import Server
from reach_workers.connectors.openapi.importer.document import Document
from reach_workers.connectors.openapi.importer.operations import api_keys

_HEADERS = (
    *("authorization", "proxy-authorization", "cookie", "accept", "accept-encoding", "host", "expect"),
    *("content-type", "content-length", "transfer-encoding", "connection", "upgrade", "te"),
    # These would turn the request into another operation, of another level.
    *("x-http-method-override", "x-http-method", "x-method-override"),
)
_CREDENTIAL_NAME = re.compile(r"(x[-_])?(api[-_]?key|((access|auth|api)[-_]?)?token)", re.IGNORECASE)
_CREDENTIAL_TEXT = re.compile(
    r"\s*(an? |the |your )?(auth\w*|api|bearer|oauth\w*) (access )?(token|key)", re.IGNORECASE
)


class Withheld:
    def __init__(self, document: Document, server: Server) -> None:
        self._signs_in = server.auth is not None
        self._names = api_keys(document) | {("header", name.lower()) for name in (*_HEADERS, *server.headers)}
        fixed = parse_qsl((server.base_url or "").partition("?")[2], keep_blank_values=True)
        self._names |= {("query", name.lower()) for name, _ in fixed}
        if server.auth and server.auth.name:
            self._names.add((server.auth.type, server.auth.name.lower()))
        self.in_query = tuple(sorted(name for place, name in self._names if place == "query"))

    def covers(self, place: str, name: str, description: str) -> bool:
        if (place, name.lower()) in self._names:
            return True
        if place == "path" or not self._signs_in or not _CREDENTIAL_NAME.fullmatch(name):
            return False
        # Outside a header, `token` is as often a page's or an invitation's, so the text must say it too.
        return place == "header" or _CREDENTIAL_TEXT.match(description) is not None
