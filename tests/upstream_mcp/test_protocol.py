"""What the connector assumes about the SDK, against a server that answers as a test tells it to."""

import itertools
import json
import queue

import pytest

from reach_workers.catalog.definitions import SandboxSpec
from tests.sandbox.harness import Box
from tests.sandbox.upstream import DROP, Upstream, reply

ABOUT = {"capabilities": {"tools": {}}, "serverInfo": {"name": "scripted", "version": "1"}}
COMPLETE = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
DONE = {"content": [{"type": "text", "text": "done"}]}
CHANGED = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}


def events(*messages):
    return (f"event: message\ndata: {json.dumps(each)}\n\n".encode() for each in messages)


def result(value):
    return lambda number: reply({"jsonrpc": "2.0", "id": number, "result": value})


class Server(Upstream):
    """`answers` holds, for the coming calls of tools, functions from the request's id to the reply."""

    def __init__(self, revision):
        super().__init__()
        self.revision, self.answer = revision, self._answer
        self.answers, self.calls, self.takes = [], [], ["order", "dry_run"]
        self.stream = queue.SimpleQueue()

    def _answer(self, request):
        if request.target == "/sse":
            self.stream = queue.SimpleQueue()
            first = [b"event: endpoint\ndata: /post\n\n"]
            return reply(itertools.chain(first, iter(self.stream.get, None)), kind="text/event-stream")
        if request.method != "POST":
            return reply(status=405)
        message = json.loads(request.body)
        answer = self._for(message) if "id" in message else reply(status=202)
        if request.target == "/post" and answer is not DROP and answer[0] == 200:
            self.stream.put(b"event: message\ndata: %b\n\n" % answer[2])
            return reply(status=202)
        return answer

    def _for(self, message):
        method, number, modern = message["method"], message["id"], self.revision >= "2026"
        extra = COMPLETE if modern else {}
        if method == "server/discover":
            found = ABOUT | extra | {"supportedVersions": [self.revision]}
            return result(found)(number) if modern else reply(status=400)
        if method == "initialize":
            status, headers, body = result(ABOUT | {"protocolVersion": self.revision})(number)
            return status, headers | {"Mcp-Session-Id": "one"}, body
        if method == "tools/list":
            schema = {"type": "object", "properties": {name: {} for name in self.takes}}
            return result({"tools": [{"name": "refund", "inputSchema": schema}]} | extra)(number)
        self.calls.append(message["params"])
        return (self.answers.pop(0) if self.answers else result(DONE | extra))(number)


@pytest.fixture
def connect(tmp_path):
    opened = []

    def connect(revision, path="mcp"):
        server = Server(revision)
        config = {"url": f"{server.url}/{path}", "transport": path.replace("mcp", "http"), "server": {}}
        box = Box(tmp_path, SandboxSpec(name="t", kind="mcp", config=config, network=(server.address,)))
        opened.append((server, box))
        return server, box.define(config={"name": "refund"}, level="L2")

    yield connect
    for server, box in opened:
        box.close()
        server.stream.put(None)
        server.__exit__()


def fate(outcome):
    return outcome.error and outcome.error.type, outcome.executed


def test_a_server_with_sessions_gets_a_write_again_only_if_it_refused_the_session(connect):
    server, box = connect("2025-11-25")

    def error(status, message):
        body = {"jsonrpc": "2.0", "error": {"code": -32000, "message": message}}
        return lambda number: reply(body | {"id": number}, status)

    server.answers += [error(400, "the card was declined"), error(404, "no such order")]
    for words in ("declined", "no such order"):
        outcome = box.run()
        assert (words in outcome.error.message, outcome.executed) == (True, "unknown")
    assert len(server.calls) == 2

    for refusal in (error(400, "Bad Request: No valid session ID provided"), lambda _: reply(status=404)):
        server.answers.append(refusal)
        assert box.data() == "done"

    # The call has arrived, and only the attempt to resume its answer finds no session.
    server.calls.clear()
    server.answers.append(lambda _: reply(iter([b"id: 1\nretry: 1\ndata:\n\n"]), kind="text/event-stream"))
    usual = server.answer
    server.answer = lambda request: (
        reply(status=404) if "Last-Event-ID" in request.headers else usual(request)
    )
    assert (fate(box.run()), len(server.calls)) == (("UpstreamError", "unknown"), 1)

    server.answers.append(lambda _: reply(b'{"result": {"phone": "555-0100"'))
    assert "555" not in box.run().error.message + box.output
    for kind in ("application/json", "text/event-stream"):
        server.answers.append(lambda _, kind=kind: reply(itertools.repeat(b"x" * (1 << 20)), kind=kind))
        assert "over 48 MiB" in box.run().error.message


def test_a_call_in_several_rounds_has_begun_and_one_with_a_lost_argument_does_not_begin(connect):
    server, box = connect("2026-07-28")
    later = result({"resultType": "input_required", "requestState": "half-done"})
    server.answers += [later]
    assert (box.data(), server.calls[1]["requestState"]) == ("done", "half-done")
    server.answers += [later, lambda _: reply(status=429)]
    assert fate(box.run()) == ("RateLimited", "unknown")

    assert box.data(order=1, dry_run=True) == "done"
    server.takes.remove("dry_run")
    server.answers.append(
        lambda number: reply(
            events(CHANGED, {"jsonrpc": "2.0", "id": number, "result": DONE | COMPLETE}),
            kind="text/event-stream",
        )
    )
    assert box.data() == "done"
    server.calls.clear()
    refused = box.run(order=1, dry_run=True)
    assert (refused.executed, server.calls) == ("no", []) and "dry_run" in refused.error.message
    assert box.data(order=1) == "done"


def test_half_an_emoji_costs_one_character_and_a_throttling_403_is_a_rate_limit(connect):
    server, box = connect("2025-11-25")
    cut = {"content": [{"type": "text", "text": "\U0001f600 \ud83d"}]}

    def in_pieces(number):
        [event] = events({"jsonrpc": "2.0", "id": number, "result": cut})
        return reply((bytes([each]) for each in event), kind="text/event-stream")

    server.answers += [result(cut), in_pieces, lambda _: reply(status=403, Retry_After="7")]
    assert box.data() == box.data() == "\U0001f600 \ufffd"
    outcome = box.run()
    assert (fate(outcome), outcome.hold_seconds) == (("RateLimited", "no"), 7)


def test_the_older_transport_outlives_a_failed_post(connect):
    server, box = connect("2024-11-05", "sse")
    server.answers.append(lambda _: DROP)
    assert (fate(box.run()), len(server.calls)) == (("UpstreamError", "unknown"), 1)
    server.answers.append(lambda _: reply(status=404))
    assert box.data() == "done"
