"""A scripted model for tests: a loopback server that the real OpenAI and Anthropic SDKs can talk to."""

import json
import re
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from reach_workers.catalog.names import alias

Json = dict[str, Any]

_THOUGHT = "_thought"  # ends the id of a call that the model thought about
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_PROPERTY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_MOST_OPENAI_TOOLS = 128
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_PIECE = 12  # characters in each streamed event
_REASONING = "reasoning_content"
_ERRORS = {400: "invalid_request_error", 401: "authentication_error", 403: "permission_error"}
_ERRORS |= {404: "not_found_error", 429: "rate_limit_error", 529: "overloaded_error"}


@dataclass(frozen=True)
class ModelRequest:
    """One request to the model."""

    provider: str
    body: Json
    key: str
    betas: str = ""  # Anthropic's header

    @property
    def tools(self) -> list[str]:
        """The aliases of the tools on offer."""
        return [each.get("function", each)["name"] for each in self.body.get("tools", ())]

    @property
    def system(self) -> str:
        return str(self.body.get("system") or "".join(self._texts("system")))

    @property
    def said(self) -> list[str]:
        """The texts in the user's messages."""
        return self._texts("user")

    @property
    def results(self) -> list[str]:
        """The results of tool calls, oldest first."""
        return [block["content"] for _, block in _request_blocks(self) if block["type"] == "tool_result"]

    @property
    def problem(self) -> str | None:
        own = _anthropic_problems if self.provider == "anthropic" else _openai_problems
        return next((each for check in (_tool_problems, _unpaired, own) for each in check(self)), None)

    def signature(self, thinking: str, before: int | None = None) -> str:
        """Binds thinking to the system prompt, the tools and the messages that came before it."""
        earlier = [pair for pair in _request_blocks(self, before) if pair[1]["type"] != "thinking"]
        bound = [self.body.get("system"), self.body.get("tools"), earlier, thinking]
        return sha256(json.dumps(bound, sort_keys=True).encode()).hexdigest()

    def _texts(self, role: str) -> list[str]:
        return [
            block["text"]
            for whose, block in _request_blocks(self)
            if (whose, block["type"]) == (role, "text")
        ]


@dataclass(frozen=True)
class ToolUse:
    name: str
    arguments: str  # JSON text, which need not be valid


@dataclass(frozen=True)
class ScriptedReply:
    text: str = ""
    calls: list[ToolUse] = field(default_factory=list)
    tokens: tuple[int, int] = (100, 20)  # read and written
    cut_off: bool = False  # as at the limit on output tokens
    broken: bool = False  # the stream stops before its end
    ending: str | None = None  # any other stop reason, such as "refusal" or "content_filter"
    thinking: str = ""  # which the next request must bring back
    cached: int = 0  # of the tokens read


@dataclass(frozen=True)
class Failure:
    """An HTTP error in place of a reply. The SDKs are told not to retry it."""

    status: int = 500
    message: str = "The model is away."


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
        self.url = f"http://127.0.0.1:{self._server.server_port}"  # the `base_url` for either provider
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
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        provider = "anthropic" if self.path.partition("?")[0].endswith("/messages") else "openai"
        key = self.headers["X-Api-Key"] or self.headers.get("Authorization", "").removeprefix("Bearer ")
        request = ModelRequest(provider, body, key, self.headers.get("Anthropic-Beta", ""))
        reply = self.server.model.answer(request)
        if isinstance(reply, Failure):
            error = _error_body(request, reply.status, reply.message)
            self._send(reply.status, "application/json", [json.dumps(error)])
        elif body.get("stream"):
            self._send(200, "text/event-stream", _stream(request, reply))
        else:
            self._send(200, "application/json", [json.dumps(_response_body(request, reply))])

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


# Requests that a real provider would refuse


def _request_blocks(request: ModelRequest, before: int | None = None) -> list[tuple[str, Json]]:
    return [(each["role"], block) for each in request.body["messages"][:before] for block in _content(each)]


def _content(message: Json) -> list[Json]:
    """Either provider's message, as Anthropic's blocks."""
    content = message.get("content") or []
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content or ""}]
    uses = [{"type": "tool_use", "id": each["id"]} for each in message.get("tool_calls") or ()]
    return [*([{"type": "text", "text": content}] if isinstance(content, str) else content), *uses]


def _tool_problems(request: ModelRequest) -> Iterator[str]:
    for tool in (each.get("function", each) for each in request.body.get("tools", ())):
        name, schema = tool["name"], tool.get("parameters") or tool.get("input_schema") or {"type": "object"}
        if not _TOOL_NAME.fullmatch(name):
            yield f"The tool name {name!r} does not match {_TOOL_NAME.pattern}."
        if schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf"}:
            yield f"The schema of {name} must be a plain object at its root."
        if request.provider == "anthropic" and not all(
            map(_PROPERTY.fullmatch, schema.get("properties", ()))
        ):
            yield f"The property names of {name} must match {_PROPERTY.pattern}."


def _unpaired(request: ModelRequest) -> Iterator[str]:
    unanswered: set[str] = set()
    for message in request.body["messages"]:
        answering = False
        for block in _content(message):
            if block["type"] == "tool_result":
                if block["tool_use_id"] not in unanswered:
                    yield "A tool result has no call before it."
                unanswered.discard(block["tool_use_id"])
            elif unanswered and not answering:
                yield "A tool call is not followed by its result."
            elif block["type"] == "tool_use":
                answering = True
                unanswered.add(block["id"])
    if unanswered:
        yield "A tool call has no result."


def _openai_problems(request: ModelRequest) -> Iterator[str]:
    """Includes DeepSeek's and Gemini's rule that a model's reasoning must be passed back."""
    if "tools" in request.body and not 0 < len(request.tools) <= _MOST_OPENAI_TOOLS:
        yield f"`tools` must have 1 to {_MOST_OPENAI_TOOLS} entries."
    for message in request.body["messages"]:
        for call in (each for each in message.get("tool_calls") or () if each["id"].endswith(_THOUGHT)):
            if "reasoning_content" not in message or "extra_content" not in call:
                yield "A call's reasoning_content and thought signature must be passed back."


def _anthropic_problems(request: ModelRequest) -> Iterator[str]:
    binding = request.body.get("thinking", {}).get("block_binding", {})
    if binding and _BINDING_BETA not in request.betas:
        yield f"`block_binding` needs the beta {_BINDING_BETA}."
    for index, message in enumerate(request.body["messages"]):
        blocks = _content(message)
        if not blocks or any(each["type"] == "text" and not each["text"].strip() for each in blocks):
            yield "Messages and text blocks must not be empty."
        thoughts = [each for each in blocks if each["type"] == "thinking"]
        stale = any(each["signature"] != request.signature(each["thinking"], index) for each in thoughts)
        if stale and binding.get("prefix_mismatch_behavior") != "drop_block":
            yield "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


# Replies, in OpenAI's and Anthropic's wire formats


def _response_body(request: ModelRequest, reply: ScriptedReply) -> Json:
    if request.provider == "anthropic":
        thought = [_thought(request, reply)] if reply.thinking else []
        text = [{"type": "text", "text": reply.text}] if reply.text else []
        uses = [_use(each) | {"input": json.loads(each.arguments)} for each in reply.calls]
        content = {"content": [*thought, *text, *uses], "stop_reason": _stop_reason(reply)}
        return _message(request, reply, reply.tokens[1]) | content
    calls = [_function(reply, each, each.arguments) for each in reply.calls]
    message: Json = {"role": "assistant", "content": reply.text or None, "refusal": None}
    message |= {name: each for name, each in (("tool_calls", calls), (_REASONING, reply.thinking)) if each}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return _completion(request, "chat.completion", [choice]) | _usage(reply)


def _error_body(request: ModelRequest, status: int, message: str) -> Json:
    kind = _ERRORS.get(status, "api_error")
    if request.provider == "anthropic":
        return {"type": "error", "error": {"type": kind, "message": message}}
    return {"error": {"type": kind, "message": message, "param": None, "code": None}}


def _stream(request: ModelRequest, reply: ScriptedReply) -> Iterator[str]:
    if request.provider == "anthropic":
        yield from (
            f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in _events(request, reply)
        )
    else:
        yield from (f"data: {json.dumps(each)}\n\n" for each in _chunks(request, reply))
        yield "" if reply.broken else "data: [DONE]\n\n"


def _pieces(text: str) -> list[str]:
    return [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]


def _chunks(request: ModelRequest, reply: ScriptedReply) -> Iterator[Json]:
    def chunk(delta: Json, ending: str | None = None) -> Json:
        return _completion(
            request, "chat.completion.chunk", [{"index": 0, "delta": delta, "finish_reason": ending}]
        )

    yield chunk({"role": "assistant", "content": "", "refusal": None})
    yield from (chunk({_REASONING: piece}) for piece in _pieces(reply.thinking))
    yield from (chunk({"content": piece}) for piece in _pieces(reply.text))
    for index, call in enumerate(reply.calls):
        yield chunk({"tool_calls": [{"index": index, **_function(reply, call, "")}]})
        for piece in _pieces(call.arguments):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    if not reply.broken:
        yield chunk({}, _finish_reason(reply))
        if request.body.get("stream_options", {}).get("include_usage"):
            yield _completion(request, "chat.completion.chunk", []) | _usage(reply)


def _completion(request: ModelRequest, kind: str, choices: list[Json]) -> Json:
    return {
        "id": "chatcmpl-1",
        "object": kind,
        "created": 0,
        "model": request.body["model"],
        "choices": choices,
    }


def _function(reply: ScriptedReply, call: ToolUse, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    plain = {"id": f"call_{secrets.token_hex(6)}", "type": "function", "function": function}
    signed = {"id": f"{plain['id']}{_THOUGHT}", "extra_content": {"google": {"thought_signature": "c2ln"}}}
    return plain | signed if reply.thinking else plain


def _usage(reply: ScriptedReply) -> Json:
    read, written = reply.tokens
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": reply.cached}}}


def _finish_reason(reply: ScriptedReply) -> str:
    return reply.ending or ("length" if reply.cut_off else "tool_calls" if reply.calls else "stop")


def _events(request: ModelRequest, reply: ScriptedReply) -> Iterator[Json]:
    yield {"type": "message_start", "message": _message(request, reply, 1)}
    yield {"type": "ping"}
    for index, (block, deltas) in enumerate(_blocks(request, reply)):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)
        yield {"type": "content_block_stop", "index": index}
    if not reply.broken:
        delta = {"stop_reason": _stop_reason(reply), "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": reply.tokens[1]}}
        yield {"type": "message_stop"}


def _blocks(request: ModelRequest, reply: ScriptedReply) -> Iterator[tuple[Json, list[Json]]]:
    """Each as it starts, and the deltas that fill it."""
    if reply.thinking:
        deltas = [{"type": "thinking_delta", "thinking": each} for each in _pieces(reply.thinking)]
        signature = {"type": "signature_delta", "signature": request.signature(reply.thinking)}
        yield {"type": "thinking", "thinking": "", "signature": ""}, [*deltas, signature]
    if reply.text:
        yield (
            {"type": "text", "text": ""},
            [{"type": "text_delta", "text": each} for each in _pieces(reply.text)],
        )
    for call in reply.calls:
        pieces = ["", *_pieces("" if call.arguments == "{}" else call.arguments)]
        yield _use(call), [{"type": "input_json_delta", "partial_json": each} for each in pieces]


def _message(request: ModelRequest, reply: ScriptedReply, written: int) -> Json:
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": request.body["model"]}
    usage = {"input_tokens": reply.tokens[0] - reply.cached, "cache_read_input_tokens": reply.cached}
    usage |= {"cache_creation_input_tokens": 0, "output_tokens": written}
    return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}


def _thought(request: ModelRequest, reply: ScriptedReply) -> Json:
    return {"type": "thinking", "thinking": reply.thinking, "signature": request.signature(reply.thinking)}


def _use(call: ToolUse) -> Json:
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(6)}", "name": call.name, "input": {}}


def _stop_reason(reply: ScriptedReply) -> str:
    return reply.ending or ("max_tokens" if reply.cut_off else "tool_use" if reply.calls else "end_turn")
