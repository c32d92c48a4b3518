"""What the gateway adds to uvicorn's connections, over raw sockets."""

import asyncio
import socket
from contextlib import suppress

import pytest
import uvicorn

from reach_workers.gateway.connection import GatewayConnection
from reach_workers.gateway.http_io import read_body, read_headers, send_json

PERIOD = 0.1
LAST = b"GET /last HTTP/1.1\r\nConnection: close\r\n\r\n"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


async def echo(scope, receive, send):
    path = scope["path"]
    if path == "/early":
        await send_json(scope, 401, "no")
    else:
        body = await read_body(receive, read_headers(scope), 1 << 20)
        await asyncio.sleep(5 * PERIOD if path == "/slow" else 0)
        await send_json(scope, 200, f"{path} {body.decode()}")


async def exchange(*parts, period=60):
    """All that the server says until it closes the connection."""
    config = uvicorn.Config(
        echo, http=GatewayConnection, lifespan="off", timeout_keep_alive=period, log_config=None
    )
    config.load()
    state = uvicorn.server.ServerState()
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    writer.write(parts[0])
    await asyncio.get_running_loop().connect_accepted_socket(
        lambda: GatewayConnection(config, state, {}), theirs
    )
    heard = b""
    with suppress(ConnectionError):
        for part in parts[1:]:
            await asyncio.sleep(0.001)
            writer.write(part)
        while part := await asyncio.wait_for(reader.read(1 << 20), 30):
            heard += part
    writer.close()
    return heard


@pytest.mark.parametrize(
    "parts",
    [
        [b"Content-Length: 2\r\n\r\nhi"],
        [b"Content-Length: 2\r\n\r\n", b"hi"],
        [b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"],
    ],
)
async def test_an_offer_to_upgrade_is_declined_and_the_body_is_kept(parts):
    heard = await exchange(b"POST /a HTTP/1.1\r\n" + H2C + parts[0], *parts[1:], LAST)
    assert heard.count(b"200 OK") == 2 and b'"/a hi"' in heard


async def test_pipelined_requests_are_answered_in_order_and_head_gets_no_body():
    heard = await exchange(b"GET /first HTTP/1.1\r\n\r\nHEAD /second HTTP/1.1\r\n\r\n" + LAST)
    assert heard.count(b"200 OK") == 3 and b"/second" not in heard
    assert heard.index(b'"/first "') < heard.index(b"connection: close") < heard.index(b'"/last "')


async def test_a_long_queue_of_requests_is_served_to_its_end():
    assert (await exchange(b"GET /a HTTP/1.1\r\nX: %b\r\n\r\n" % (b"x" * 500) * 1500 + LAST)).count(
        b"200 OK"
    ) == 1501


async def test_a_body_that_was_refused_unread_is_not_taken_for_the_next_request():
    body = b"GET /hidden HTTP/1.1\r\n\r\n" * 20_000
    heard = await exchange(b"POST /early HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body), body, LAST)
    assert heard.count(b"HTTP/1.1") == 2 and b"/hidden" not in heard


async def test_long_headers_and_a_long_body_pass_again_and_again():
    head = b"POST /a HTTP/1.1\r\nX-Long: " + b"x" * 65_000 + b"\r\nContent-Length: 900000\r\n\r\n"
    heard = await exchange(head, b"." * 900_000, head, b"." * 900_000, LAST)
    assert heard.count(b"200 OK") == 3 and heard.count(b".") > 1_800_000


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\nX-Long: ",
        b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nX-Trailer: ",
    ],
    ids=["url", "header", "trailer"],
)
async def test_a_head_without_an_end_is_refused(start):
    assert b"65,536 bytes" in await exchange(start, *[b"x" * 10_000] * 7)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [(b"\x16\x03\x01\x02\x00", b"without TLS"), (b"CONNECT a:1 HTTP/1.1\r\n\r\n", b"no proxy")],
)
async def test_a_client_that_mistakes_the_gateway_is_told(sent, cause):
    assert cause in await exchange(sent)


@pytest.mark.parametrize("sent", [b"", b"GET / HT", b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf"])
async def test_a_stalled_connection_is_closed(sent):
    assert await exchange(sent, period=PERIOD) == b""


async def test_a_slow_answer_is_no_stall_but_idling_after_it_is():
    assert (await exchange(b"GET /slow HTTP/1.1\r\n\r\n", period=PERIOD)).endswith(b'"/slow "')
