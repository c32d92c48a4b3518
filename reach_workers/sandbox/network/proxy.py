"""A sandbox's way to the egress proxy, which would otherwise take it to any host at all."""

import asyncio
import re
import ssl
from collections.abc import Callable
from contextlib import closing
from urllib.parse import SplitResult, urlsplit

import h11

from reach_workers.proxies import Proxies
from reach_workers.sandbox.network.rules import NetworkRules, network_advice

_CHUNK = 1 << 18
_CONNECT_SECONDS = 10
_PLAIN_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[1-9]\d*)?")


class ProxyRelay:
    """Passes one request of each connection on to the proxy, if the host that it names is declared."""

    def __init__(
        self,
        proxy: SplitResult,
        rules: NetworkRules,
        refuse: Callable[[str], None],
        logins: Proxies | None = None,
    ) -> None:
        """`logins` are the worker's own variables, whose passwords the sandbox is not given."""
        self._proxy, self._logins = proxy, logins
        self.host, self.port = proxy.hostname or "", _port_of(proxy)
        self._uses_tls = proxy.scheme == "https"
        self._tls: ssl.SSLContext | None = None
        self._rules, self._refuse = rules, refuse

    async def serve_stream(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        incoming = h11.Connection(h11.SERVER)
        request = await _next_event(incoming, reader)
        if not isinstance(request, h11.Request):
            return None
        tunnel, target = request.method == b"CONNECT", request.target.decode()
        wanted = urlsplit(f"https://{target}" if tunnel else target)
        host, port = wanted.hostname or "", _port_of(wanted)
        # The proxy might find another host than we do in a name with a user or an escape in it.
        if not (_PLAIN_HOST.fullmatch(wanted.netloc) and wanted.scheme in ("http", "https")):
            return _answer(writer, "400 Bad Request", "The request does not name one host.")
        if not self._rules.allows(host, port):
            self._refuse(advice := network_advice(host, port))
            return _answer(writer, "403 Forbidden", advice)
        try:
            from_proxy, to_proxy = await asyncio.wait_for(self._connect(), _CONNECT_SECONDS)
        except OSError as error:
            return _answer(writer, "502 Bad Gateway", f"The proxy cannot be reached: {error}")
        with closing(to_proxy):
            outgoing = h11.Connection(h11.CLIENT)
            login = self._logins.authorization(self._proxy, wanted.scheme) if self._logins else None
            to_proxy.write(outgoing.send(_for_proxy(request, wanted, login)) or b"")
            if not tunnel:
                sending = _send_body(incoming, reader, outgoing, to_proxy)
            else:
                head = await from_proxy.readuntil(b"\r\n\r\n")
                writer.write(_closing(head))
                if not head.partition(b" ")[2].startswith(b"2"):
                    return None  # what the sandbox sent next, the proxy would take for a new request
                to_proxy.write(incoming.trailing_data[0])
                sending = _copy(reader, to_proxy)
            task = asyncio.ensure_future(sending)
            try:
                await _copy(from_proxy, writer)
            finally:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if self._uses_tls and not self._tls:
            self._tls = ssl.create_default_context()
        return await asyncio.open_connection(self.host, self.port, ssl=self._tls)


def _port_of(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _for_proxy(request: h11.Request, wanted: SplitResult, login: bytes | None) -> h11.Request:
    replaced = (b"host", b"connection", b"proxy-connection")
    headers = [(b"Host", wanted.netloc.encode())]
    headers += [(name, value) for name, value in request.headers.raw_items() if name.lower() not in replaced]
    names = {name for name, _ in request.headers}
    if {b"content-length", b"transfer-encoding"} <= names:
        raise h11.RemoteProtocolError("With two lengths, a body could hide a second request")
    # A proxy may answer TRACE with the request's own headers.
    if login and b"proxy-authorization" not in names and request.method.upper() != b"TRACE":
        headers.append((b"Proxy-Authorization", login))
    target = wanted.netloc
    if request.method != b"CONNECT":
        target = wanted._replace(path=wanted.path or "/", fragment="").geturl()
        headers.append((b"Connection", b"close"))
    return h11.Request(method=request.method, target=target, headers=headers)


def _closing(head: bytes) -> bytes:
    """A refusal is passed on without its body, and tells the client to use a new connection for a retry."""
    status, *headers = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
    if status.partition(b" ")[2].startswith(b"2"):
        return head
    challenges = [each for each in headers if each.lower().startswith(b"proxy-authenticate:")]
    return b"\r\n".join([status, *challenges, b"Content-Length: 0", b"Connection: close", b"", b""])


async def _next_event(connection: h11.Connection, reader: asyncio.StreamReader) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(await reader.read(_CHUNK))
    return event


async def _send_body(
    incoming: h11.Connection,
    reader: asyncio.StreamReader,
    outgoing: h11.Connection,
    writer: asyncio.StreamWriter,
) -> None:
    with closing(writer):
        while isinstance(event := await _next_event(incoming, reader), h11.Data | h11.EndOfMessage):
            writer.write(outgoing.send(event) or b"")
            await writer.drain()
        await reader.read(1)  # until the sandbox hangs up


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer):
        while data := await reader.read(_CHUNK):
            writer.write(data)
            await writer.drain()


def _answer(writer: asyncio.StreamWriter, status: str, text: str) -> None:
    body = text.encode()
    head = (
        f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close"
    )
    writer.write(f"{head}\r\n\r\n".encode() + body)
