"""A scripted model for tests: a loopback server that the real OpenAI and Anthropic SDKs can talk to."""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from reach_workers.catalog.names import alias
from reach_workers.testing import model_wire
from reach_workers.testing.model_checks import Asked
from reach_workers.testing.model_wire import Reply, ToolUse

__all__ = ["Asked", "Failure", "Reply", "ScriptedModel", "use"]


@dataclass(frozen=True)
class Failure:
    """An HTTP error in place of a reply. The SDKs are told not to retry it."""

    status: int = 500
    message: str = "The model is away."


Line = str | ToolUse | list[ToolUse] | Reply | Failure


def use(tool: str, /, **arguments: Any) -> ToolUse:
    """A tool call, by the tool's real name."""
    return ToolUse(alias(tool), json.dumps(arguments, ensure_ascii=False))


class ScriptedModel:
    """Answers each request with the next line of its script, and keeps the requests in `asked`.

    A line is a text, a `use(...)`, a list of those calls, a `Reply`, a `Failure`, or a function from
    `Asked` to one of these. It refuses the requests that a provider would.
    """

    def __init__(self, *script: Line | Callable[[Asked], Line]) -> None:
        self.play(*script)
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"  # the `base_url` for either provider
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def play(self, *script: Line | Callable[[Asked], Line]) -> None:
        """Starts over with a new script."""
        self.asked: list[Asked] = []
        self.script = deque(script)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def answer(self, asked: Asked) -> Reply | Failure:
        self.asked.append(asked)
        if problem := asked.problem:
            return Failure(400, problem)
        try:
            line = self.script.popleft()
        except IndexError:
            return Failure(400, "The script has no line left.")
        line = line(asked) if callable(line) else line
        if isinstance(line, Reply | Failure):
            return line
        return (
            Reply(line) if isinstance(line, str) else Reply(calls=line if isinstance(line, list) else [line])
        )


class _Server(ThreadingHTTPServer):
    model: ScriptedModel
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        provider = "anthropic" if self.path.partition("?")[0].endswith("/messages") else "openai"
        key = self.headers["X-Api-Key"] or self.headers.get("Authorization", "").removeprefix("Bearer ")
        asked = Asked(provider, body, key, self.headers.get("Anthropic-Beta", ""))
        reply = self.server.model.answer(asked)
        if isinstance(reply, Failure):
            error = model_wire.error(asked, reply.status, reply.message)
            self._send(reply.status, "application/json", [json.dumps(error)])
        elif body.get("stream"):
            self._send(200, "text/event-stream", model_wire.streamed(asked, reply))
        else:
            self._send(200, "application/json", [json.dumps(model_wire.at_once(asked, reply))])

    def _send(self, status: int, kind: str, parts: Iterable[str]) -> None:
        with suppress(ConnectionError):  # a test may well have killed the client
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("X-Should-Retry", "false")
            self.end_headers()
            for part in parts:
                self.wfile.write(part.encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass
