"""A scripted model for tests: a loopback server that the providers' real SDKs can talk to."""

import json
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from reach_workers.catalog.names import alias
from reach_workers.testing.model_replies import Failure, ScriptedReply, ToolUse, encoded
from reach_workers.testing.model_requests import ModelRequest

__all__ = ["Failure", "ModelRequest", "ScriptedModel", "ScriptedReply", "ToolUse", "use"]

_APIS = {  # by the end of the path
    "/messages": "anthropic",
    "/responses": "openai-responses",
    ":generateContent": "gemini",
    ":streamGenerateContent": "gemini",
    "/converse-stream": "bedrock",
}

Line = str | ToolUse | list[ToolUse] | ScriptedReply | Failure


def use(tool: str, /, **arguments: Any) -> ToolUse:
    """A tool call, by the tool's real name."""
    return ToolUse(alias(tool), json.dumps(arguments, ensure_ascii=False))


class ScriptedModel:
    """Answers each request with the next line of its script, and keeps the requests in `asked`.

    A line is a text, a `use(...)`, a list of those calls, a `ScriptedReply`, a `Failure`, or a function from
    `ModelRequest` to one of these. It refuses the requests that a provider would.
    """

    def __init__(self, *script: Line | Callable[[ModelRequest], Line]) -> None:
        self.play(*script)
        self._server = _ModelServer(("127.0.0.1", 0), _ModelHandler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"  # the `base_url` for any provider
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def play(self, *script: Line | Callable[[ModelRequest], Line]) -> None:
        """Starts over with a new script."""
        self.asked: list[ModelRequest] = []
        self.script = deque(script)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def answer(self, request: ModelRequest) -> ScriptedReply | Failure:
        self.asked.append(request)
        if problem := request.problem:
            return Failure(400, problem)
        try:
            line = self.script.popleft()
        except IndexError:
            return Failure(400, "The script has no line left.")
        line = line(request) if callable(line) else line
        if isinstance(line, ScriptedReply | Failure):
            return line
        return (
            ScriptedReply(line)
            if isinstance(line, str)
            else ScriptedReply(calls=line if isinstance(line, list) else [line])
        )


class _ModelServer(ThreadingHTTPServer):
    model: ScriptedModel
    request_queue_size = 128


class _ModelHandler(BaseHTTPRequestHandler):
    server: _ModelServer

    def do_POST(self) -> None:
        body, headers = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers
        path = self.path.partition("?")[0]
        provider = next((name for end, name in _APIS.items() if path.endswith(end)), "openai")
        key = headers["X-Api-Key"] or headers["X-Goog-Api-Key"] or headers.get("Authorization", "")
        request = ModelRequest(provider, body, key.removeprefix("Bearer "), headers.get("Anthropic-Beta", ""))
        reply = self.server.model.answer(request)
        streamed = body.get("stream") or path.endswith((":streamGenerateContent", "/converse-stream"))
        kind, parts = encoded(request, reply, bool(streamed))
        with suppress(ConnectionError):  # a test may well have killed the client
            self.send_response(reply.status if isinstance(reply, Failure) else 200)
            self.send_header("Content-Type", kind)
            self.send_header("X-Should-Retry", "false")
            self.end_headers()
            self.wfile.writelines(parts)

    def log_message(self, format: str, *args: Any) -> None:
        pass
