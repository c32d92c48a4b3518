"""What `connectors.http.connections` assumes about aiohttp, against servers that bend the protocol."""

import gzip
import socket
import threading
import zlib
from contextlib import suppress

import pytest

from reach_workers.catalog.definitions import SandboxSpec
from tests.sandbox.harness import eventually
from tests.sandbox.upstream import reply


def ok(body, more=b""):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n%b\r\n%b" % (len(body), more, body)


class Last(bytes):
    """The server hangs up after it."""


class Wire:
    """Answers each request, once `ending` has come, with the next of `script`, byte for byte."""

    def __init__(self, listener):
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        self.script, self.seen, self.peers, self.ending = [], [], [], b"\r\n\r\n"
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener):
        try:
            while True:
                self.peers.append(listener.accept()[0])
                threading.Thread(target=self._serve, args=[self.peers[-1]], daemon=True).start()
        except OSError:
            return

    def _serve(self, peer):
        received = b""
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with peer, suppress(ConnectionError):
            while more := peer.recv(1 << 16):
                if (received := received + more).endswith(self.ending):
                    self.seen.append(received)
                    received = b""
                    peer.sendall(answer := self.script.pop(0))
                    if isinstance(answer, Last):
                        return


@pytest.fixture
def wire():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Wire(listener)
        listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def box(start, wire):
    box = start(SandboxSpec(name="t", kind="http", config={}, network=(wire.address,)))
    return box.define(config={"method": "GET", "url": f"http://{wire.address}"})


def test_unusual_answers_are_read_and_one_that_came_unasked_goes_to_nobody(box, wire):
    wire.script += [
        b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n" + ok(b"after hints"),
        ok(b"long header", b"Content-Security-Policy: %b\r\n" % (b"x" * 60_000)),
        "HTTP/1.1 302 Found\r\nContent-Length: 0\r\nLocation: /订 单?a=b#c\r\n\r\n".encode(),
        ok(b"moved"),
        ok(b"mine"),
    ]
    assert [box.data(), box.data(), box.data()] == ["after hints", "long header", "moved"]
    assert [each.split()[1] for each in wire.seen[2:]] == [b"/", b"/%E8%AE%A2%20%E5%8D%95?a=b"]

    wire.peers[-1].sendall(ok(b"unasked"))
    box.send(box.job(tool="undefined"))  # a turn of its loop, in which it reads that
    box.outcome()
    assert box.data() == "mine"


def test_an_answer_that_is_not_http_is_not_quoted(box, wire):
    wire.script += [b"HTTP/1.1 2x0 half-a-secr\r\n\r\n", ok(b"", b"X: %b\r\n" % (b"half-a-secr" * 7000))]
    wire.script.append(Last(b"HTTP/1.1 200 OK\r\nSet-Cookie: id=half-a-secr"))
    for outcome in box.run(), box.run(), box.run():
        assert (outcome.error.type, outcome.executed) == ("UpstreamError", "unknown")
        assert "half-a-secr" not in outcome.error.message


def test_a_compressed_answer_is_whole_or_an_error(box, wire):
    text = " ".join(map(str, range(900))).encode()
    zipped, deflated = gzip.compress(text), zlib.compress(text)
    for packing, body in (b"GZIP", zipped), (b"deflate", deflated), (b"deflate", deflated[2:-4]):
        header = b"Content-Encoding: %b\r\n" % packing
        wire.script += [ok(body, header), ok(b"", header), ok(body[:800], header)]
        assert [box.data(), box.data()] == [text.decode(), None]
        assert "compressed body is damaged" in box.run().error.message


def test_a_bodiless_write_states_its_true_length_and_no_type(start, upstream):
    box = start(SandboxSpec(name="t", kind="http", config={}, network=(upstream.address,)))
    upstream.script.append(reply(status=204))
    box.define(config={"method": "DELETE", "url": upstream.url, "headers": {"Content-Length": "9"}}).data()
    assert (upstream.seen[0].headers["Content-Length"], upstream.seen[0].headers["Content-Type"]) == (
        "0",
        None,
    )


def test_ctx_http_streams_uploads_and_tells_a_slow_answer_from_no_connection(python_tool, wire):
    source = """
        import httpx

        async def parts():
            yield b"one"
            yield b"two"

        async def t(ctx, url, seconds=None):
            timeout = httpx.Timeout(None, read=seconds)
            try:
                return (await ctx.http.post(url, content=parts(), timeout=timeout)).text
            except httpx.TransportError as error:
                return type(error).__name__
    """
    box, url = python_tool(source, network=(wire.address,)), f"http://{wire.address}/up"
    wire.ending = b"\r\n0\r\n\r\n"
    wire.script += [ok(b"stored"), b"not HTTP\r\n\r\n", b""]
    answers = [box.data(url=url), box.data(url=url), box.data(url=url, seconds=0.05)]
    assert answers == ["stored", "ReadError", "ReadTimeout"]
    assert wire.seen[0].endswith(b"\r\n\r\n3\r\none\r\n3\r\ntwo\r\n0\r\n\r\n")
    eventually(lambda: len(wire.seen) == 3)


def test_a_streamed_upload_must_have_the_length_that_it_states(python_tool, wire):
    source = """
        async def parts():
            yield b"onetwo"

        async def t(ctx, url, length):
            headers = {"Content-Length": length, "Transfer-Encoding": "chunked"}
            return (await ctx.http.post(url, content=parts(), headers=headers)).text
    """
    box, url = python_tool(source, network=(wire.address,)), f"http://{wire.address}/up"
    wire.ending = b"\r\n\r\nonetwo"
    wire.script += [ok(b"stored")] * 2
    assert "longer than its Content-Length" in box.run(url=url, length="3").error.message
    assert box.data(url=url, length="6") == "stored"
    assert b"chunked" not in wire.seen[0]
    assert "shorter than its Content-Length" in box.run(url=url, length="9").error.message
