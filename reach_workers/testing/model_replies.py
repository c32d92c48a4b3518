"""The scripted model's replies, and their form on the wire in each provider's API."""

import json
import secrets
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from reach_workers.testing.model_requests import SIGNATURE, THOUGHT, Json, ModelRequest

_PIECE = 12  # characters in each streamed event
_REASONING = "reasoning_content"
_ERRORS = {400: "invalid_request_error", 401: "authentication_error", 403: "permission_error"}
_ERRORS |= {404: "not_found_error", 429: "rate_limit_error", 529: "overloaded_error"}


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
    into_cache: int = 0  # likewise; only in Anthropic's format


@dataclass(frozen=True)
class Failure:
    """An HTTP error in place of a reply. OpenAI's and Anthropic's SDKs are told not to retry it."""

    status: int = 500
    message: str = "The model is away."


def encoded(
    request: ModelRequest, reply: ScriptedReply | Failure, streamed: bool
) -> tuple[str, Iterable[bytes]]:
    """The media type, and the body in parts."""
    if isinstance(reply, Failure):
        return "application/json", [json.dumps(_error(request, reply)).encode()]
    if not streamed:
        return "application/json", [json.dumps(_unstreamed(request, reply)).encode()]
    if request.provider == "bedrock":
        return "application/vnd.amazon.eventstream", (_frame(*each) for each in _converse_events(reply))
    return "text/event-stream", map(str.encode, _server_sent(request, reply))


def _error(request: ModelRequest, failure: Failure) -> Json:
    error = {"type": _ERRORS.get(failure.status, "api_error"), "message": failure.message}
    bodies: dict[str, Json] = {
        "anthropic": {"type": "error", "error": error},
        "bedrock": {"message": failure.message},
        "gemini": {"error": {"code": failure.status, "message": failure.message}},
    }
    return bodies.get(request.provider, {"error": error | {"param": None, "code": None}})


def _server_sent(request: ModelRequest, reply: ScriptedReply) -> Iterator[str]:
    if request.provider == "openai":
        yield from (f"data: {json.dumps(each)}\n\n" for each in _chunks(request, reply))
        yield "" if reply.broken else "data: [DONE]\n\n"
    elif request.provider == "gemini":
        yield from (f"data: {json.dumps(each)}\n\n" for each in _candidates(reply))
    else:
        events = _events if request.provider == "anthropic" else _response_events
        yield from (f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events(request, reply))


def _unstreamed(request: ModelRequest, reply: ScriptedReply) -> Json:
    if request.provider == "openai-responses":
        return _response(request, reply, _output(reply))
    if request.provider == "gemini":
        return _candidate(reply, _gemini_parts(reply), last=True)
    if request.provider == "anthropic":
        thought = [_thought(request, reply)] if reply.thinking else []
        text = [{"type": "text", "text": reply.text}] if reply.text else []
        uses = [_use(reply, each) | {"input": json.loads(each.arguments)} for each in reply.calls]
        content = {"content": [*thought, *text, *uses], "stop_reason": _stop_reason(reply)}
        return _message(request, reply, reply.tokens[1]) | content
    calls = [_function(reply, each, each.arguments) for each in reply.calls]
    message: Json = {"role": "assistant", "content": reply.text or None, "refusal": None}
    message |= {name: each for name, each in (("tool_calls", calls), (_REASONING, reply.thinking)) if each}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return _completion(request, "chat.completion", [choice]) | _usage(reply)


def _pieces(text: str) -> list[str]:
    return [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]


def _call_id(reply: ScriptedReply, prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(6)}{THOUGHT if reply.thinking else ''}"


# OpenAI's Chat Completions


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
    plain = {"id": _call_id(reply, "call"), "type": "function", "function": function}
    return (
        plain | {"extra_content": {"google": {"thought_signature": SIGNATURE}}} if reply.thinking else plain
    )


def _usage(reply: ScriptedReply) -> Json:
    read, written = reply.tokens
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": reply.cached}}}


def _finish_reason(reply: ScriptedReply) -> str:
    return reply.ending or ("length" if reply.cut_off else "tool_calls" if reply.calls else "stop")


# Anthropic's Messages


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
        yield _use(reply, call), [{"type": "input_json_delta", "partial_json": each} for each in pieces]


def _message(request: ModelRequest, reply: ScriptedReply, written: int) -> Json:
    head: Json = {"id": "msg_1", "type": "message", "role": "assistant", "model": request.body["model"]}
    uncached = reply.tokens[0] - reply.cached - reply.into_cache
    usage = {"input_tokens": uncached, "cache_read_input_tokens": reply.cached}
    usage |= {"cache_creation_input_tokens": reply.into_cache, "output_tokens": written}
    if "block_binding" in request.body.get("thinking", {}):
        dropped = {"type": "thinking_dropped", "reason": "prefix_binding_mismatch", "path": "messages.1"}
        head |= {"input_transformations": [dropped]}
    return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}


def _thought(request: ModelRequest, reply: ScriptedReply) -> Json:
    return {"type": "thinking", "thinking": reply.thinking, "signature": request.signature(reply.thinking)}


def _use(reply: ScriptedReply, call: ToolUse) -> Json:
    return {"type": "tool_use", "id": _call_id(reply, "toolu"), "name": call.name, "input": {}}


def _stop_reason(reply: ScriptedReply) -> str:
    return reply.ending or ("max_tokens" if reply.cut_off else "tool_use" if reply.calls else "end_turn")


# OpenAI's Responses


def _output(reply: ScriptedReply) -> list[Json]:
    summary = [{"type": "summary_text", "text": reply.thinking}]
    reasoning = {"type": "reasoning", "id": _call_id(reply, "rs"), "summary": summary}
    content = [{"type": "output_text", "text": reply.text, "annotations": []}]
    message = {"type": "message", "id": _call_id(reply, "msg"), "role": "assistant", "content": content}
    items: list[Json] = [reasoning | {"encrypted_content": SIGNATURE}] if reply.thinking else []
    items += [message | {"status": "completed"}] if reply.text else []
    for call in reply.calls:
        ids = {"id": _call_id(reply, "fc"), "call_id": _call_id(reply, "call")}
        items.append({"type": "function_call", **ids, "name": call.name, "arguments": call.arguments})
    return items


def _response(request: ModelRequest, reply: ScriptedReply, output: list[Json]) -> Json:
    (read, written), reason = reply.tokens, reply.ending or (reply.cut_off and "max_output_tokens")
    usage: Json = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    usage |= {"input_tokens_details": {"cached_tokens": reply.cached}}
    usage |= {"output_tokens_details": {"reasoning_tokens": 0}}
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": request.body["model"]}
    status = {"status": "incomplete", "incomplete_details": {"reason": reason}} if reason else {}
    return head | {"output": output, "usage": usage, "status": "completed"} | status


def _response_events(request: ModelRequest, reply: ScriptedReply) -> Iterator[Json]:
    whole = _response(request, reply, _output(reply))
    started: Json = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield {"type": "response.created", "response": whole | started}
    for index, item in enumerate(whole["output"]):
        kind, text, empty = {
            "reasoning": ("reasoning_summary_text", reply.thinking, {"summary": []}),
            "message": ("output_text", reply.text, {"content": []}),
            "function_call": ("function_call_arguments", item.get("arguments"), {"arguments": ""}),
        }[item["type"]]
        place = {"output_index": index, "item_id": item["id"], "content_index": 0, "summary_index": 0}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        yield from ({"type": f"response.{kind}.delta", **place, "delta": each} for each in _pieces(text))
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    if not reply.broken:
        yield {"type": f"response.{whole['status']}", "response": whole}


# Gemini's generateContent


def _gemini_parts(reply: ScriptedReply) -> list[Json]:
    calls: list[Json] = [
        {
            "functionCall": {
                "id": _call_id(reply, "call"),
                "name": each.name,
                "args": json.loads(each.arguments),
            }
        }
        for each in reply.calls
    ]
    if calls and reply.thinking:
        calls[0]["thoughtSignature"] = SIGNATURE
    thoughts = [{"text": reply.thinking, "thought": True}] if reply.thinking else []
    return [*thoughts, *({"text": each} for each in _pieces(reply.text)), *calls]


def _candidates(reply: ScriptedReply) -> Iterator[Json]:
    yield from (_candidate(reply, [part], last=False) for part in _gemini_parts(reply))
    if not reply.broken:
        yield _candidate(reply, [{"text": ""}], last=True)


def _candidate(reply: ScriptedReply, parts: list[Json], *, last: bool) -> Json:
    ending = {"finishReason": reply.ending or ("MAX_TOKENS" if reply.cut_off else "STOP")} if last else {}
    read, written = reply.tokens
    usage = {
        "promptTokenCount": read,
        "candidatesTokenCount": written,
        "cachedContentTokenCount": reply.cached,
    }
    return {"candidates": [{"content": {"role": "model", "parts": parts}, **ending}], "usageMetadata": usage}


# Bedrock's ConverseStream


def _converse_events(reply: ScriptedReply) -> Iterator[tuple[str, Json]]:
    thinking = [{"reasoningContent": each} for each in ({"text": reply.thinking}, {"signature": SIGNATURE})]
    blocks: list[tuple[ToolUse | None, list[Json]]] = [(None, thinking)] if reply.thinking else []
    blocks += [(None, [{"text": each} for each in _pieces(reply.text)])] if reply.text else []
    blocks += [
        (call, [{"toolUse": {"input": each}} for each in _pieces(call.arguments)]) for call in reply.calls
    ]
    yield "messageStart", {"role": "assistant"}
    for index, (call, deltas) in enumerate(blocks):
        place = {"contentBlockIndex": index}
        if call:
            start = {"toolUse": {"toolUseId": _call_id(reply, "tooluse"), "name": call.name}}
            yield "contentBlockStart", {**place, "start": start}
        yield from (("contentBlockDelta", {**place, "delta": each}) for each in deltas)
        yield "contentBlockStop", place
    if not reply.broken:
        read, written = reply.tokens
        usage = {"inputTokens": read - reply.cached, "cacheReadInputTokens": reply.cached}
        yield "messageStop", {"stopReason": _stop_reason(reply)}
        yield "metadata", {"usage": usage | {"outputTokens": written, "totalTokens": read + written}}


def _frame(kind: str, event: Json) -> bytes:
    """AWS's event stream: two lengths, string headers and the payload, with a checksum after each half."""
    named = {b":event-type": kind.encode(), b":message-type": b"event"}
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value for name, value in named.items()
    )
    payload = json.dumps(event).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    return _checked(_checked(prelude) + headers + payload)


def _checked(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4)
