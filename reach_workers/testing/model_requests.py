"""A request to the scripted model, in any provider's API, and the rules by which it would be refused."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

Json = dict[str, Any]

THOUGHT = "_thought"  # ends the id of a call that the model thought about
SIGNATURE = "c2lnbmVk"  # where a provider's signature does not depend on the conversation
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_PROPERTY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_MOST_OPENAI_TOOLS = 128
_BINDING_BETA = "thinking-binding-controls-2026-08-01"


@dataclass(frozen=True)
class ModelRequest:
    """One request to the model."""

    provider: str  # whose API it is: openai, openai-responses, anthropic, gemini or bedrock
    body: Json
    key: str
    betas: str = ""  # Anthropic's header

    @property
    def tools(self) -> list[str]:
        """The aliases of the tools on offer."""
        return [name for name, _ in _tools(self)]

    @property
    def system(self) -> str:
        body = self.body
        given = (
            body.get("system") or body.get("instructions") or body.get("systemInstruction", {}).get("parts")
        )
        return _text_of(given or "") or "".join(self._texts("system") + self._texts("developer"))

    @property
    def said(self) -> list[str]:
        """The texts in the user's messages."""
        return self._texts("user")

    @property
    def results(self) -> list[str]:
        """The results of tool calls, oldest first."""
        return [block["content"] for _, block in self._blocks() if block["type"] == "tool_result"]

    @property
    def problem(self) -> str | None:
        checks = (_tool_problems, _unpaired, _OWN_PROBLEMS[self.provider])
        return next((each for check in checks for each in check(self)), None)

    @cached_property
    def messages(self) -> list[tuple[str, list[Json]]]:
        """Each message's role, and its content as Anthropic's blocks, whatever the API."""
        listed = self.body.get("messages") or self.body.get("contents") or self.body.get("input") or []
        listed = [{"role": "user", "content": listed}] if isinstance(listed, str) else listed
        return [(each.get("role", ""), list(map(_block, _parts(each)))) for each in listed]

    def signature(self, thinking: str, before: int | None = None) -> str:
        """Binds thinking to the system prompt, the tools and the messages that came before it."""
        earlier = [pair for pair in self._blocks(before) if pair[1]["type"] != "thinking"]
        bound = [self.system, _tools(self), earlier, thinking]
        return sha256(json.dumps(bound, sort_keys=True).encode()).hexdigest()

    def _blocks(self, before: int | None = None) -> list[tuple[str, Json]]:
        return [(role, block) for role, blocks in self.messages[:before] for block in blocks]

    def _texts(self, role: str) -> list[str]:
        return [block["text"] for whose, block in self._blocks() if (whose, block["type"]) == (role, "text")]


def _parts(message: Json) -> list[Json]:
    if message.get("role") == "tool" or message.get("type", "message") != "message":
        return [message]
    content = message.get("content") or message.get("parts") or []
    return [
        *([{"text": content}] if isinstance(content, str) else content),
        *(message.get("tool_calls") or ()),
    ]


def _block(part: Json) -> Json:
    match part:
        case (
            {"tool_use_id": call, "content": result}
            | {"tool_call_id": call, "content": result}
            | {"type": "function_call_output", "call_id": call, "output": result}
            | {"toolResult": {"toolUseId": call, "content": result}}
        ):
            return {"type": "tool_result", "tool_use_id": call, "content": _text_of(result or "")}
        case {"functionResponse": {"response": result} as answer}:
            text = "".join(map(str, result.values()))
            return {"type": "tool_result", "tool_use_id": answer.get("id"), "content": text}
        case (
            {"type": "tool_use" | "function", "id": call}
            | {"type": "function_call", "call_id": call}
            | {"toolUse": {"toolUseId": call}}
            | {"functionCall": {"id": call}}
        ):
            return {"type": "tool_use", "id": call}
        case {"thinking": str(text), "signature": signature} | {
            "reasoningContent": {"reasoningText": {"text": text, "signature": signature}}
        }:
            return {"type": "thinking", "thinking": text, "signature": signature}
        case {"text": text} if not part.get("thought"):
            return {"type": "text", "text": text}
    return {"type": "other"}


def _text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(each.get("text", "") for each in content)


def _tools(request: ModelRequest) -> list[tuple[str, Json]]:
    """Each one's name and schema."""
    listed = request.body.get("tools") or request.body.get("toolConfig", {}).get("tools", ())
    inner = (
        each.get("function") or each.get("toolSpec") or each for each in listed if "cachePoint" not in each
    )
    tools = [tool for each in inner for tool in each.get("functionDeclarations", [each])]
    keys = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")
    return [
        (tool["name"], next(filter(None, map(tool.get, keys)), tool.get("inputSchema", {}).get("json", {})))
        for tool in tools
    ]


def _tool_problems(request: ModelRequest) -> Iterator[str]:
    for name, schema in _tools(request):
        if not _TOOL_NAME.fullmatch(name):
            yield f"The tool name {name!r} does not match {_TOOL_NAME.pattern}."
        if schema and (schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf"}):
            yield f"The schema of {name} must be a plain object at its root."
        odd = not all(map(_PROPERTY.fullmatch, schema.get("properties", ())))
        if odd and request.provider in ("anthropic", "bedrock"):
            yield f"The property names of {name} must match {_PROPERTY.pattern}."


def _unpaired(request: ModelRequest) -> Iterator[str]:
    unanswered: set[str] = set()
    for role, blocks in request.messages:
        answering = not role  # in OpenAI's Responses, each call of a reply is an item without a role
        for block in blocks:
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
        for call in (each for each in message.get("tool_calls") or () if each["id"].endswith(THOUGHT)):
            if "reasoning_content" not in message or "extra_content" not in call:
                yield "A call's reasoning_content and thought signature must be passed back."


def _responses_problems(request: ModelRequest) -> Iterator[str]:
    reasoned = False
    for item in request.body["input"] if isinstance(request.body["input"], list) else ():
        if item.get("type") == "reasoning":
            reasoned = True
            if request.body.get("store") is False and item.get("encrypted_content") != SIGNATURE:
                yield "Items are not kept when `store` is false, so reasoning needs its encrypted_content."
        elif item.get("type") == "function_call_output":
            reasoned = False
        elif item.get("call_id", "").endswith(THOUGHT) and not reasoned:
            yield "A function_call was provided without its required reasoning item."


def _anthropic_problems(request: ModelRequest) -> Iterator[str]:
    binding = request.body.get("thinking", {}).get("block_binding", {})
    if binding and _BINDING_BETA not in request.betas:
        yield f"`block_binding` needs the beta {_BINDING_BETA}."
    yield from _claude_problems(request)
    for index, (_, blocks) in enumerate(request.messages):
        thoughts = [each for each in blocks if each["type"] == "thinking"]
        stale = any(each["signature"] != request.signature(each["thinking"], index) for each in thoughts)
        if stale and binding.get("prefix_mismatch_behavior") != "drop_block":
            yield "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


def _claude_problems(request: ModelRequest) -> Iterator[str]:
    for _, blocks in request.messages:
        if not blocks or any(each["type"] == "text" and not each["text"].strip() for each in blocks):
            yield "Messages and text blocks must not be empty."
        elif any(each.get("id", "").endswith(THOUGHT) for each in blocks) and blocks[0]["type"] != "thinking":
            yield "A reply with tool calls must start with its signed thinking."


def _bedrock_problems(request: ModelRequest) -> Iterator[str]:
    yield from _claude_problems(request)
    roles = [role for role, _ in request.messages]
    if roles != [("user", "assistant")[index % 2] for index in range(len(roles))]:
        yield "A conversation must start with the user, and alternate between user and assistant."
    if request.results and "toolConfig" not in request.body:
        yield "The toolConfig field must be defined when using toolUse and toolResult content blocks."


def _gemini_problems(request: ModelRequest) -> Iterator[str]:
    for message in request.body["contents"]:
        first: Json = next(
            (part for part in message["parts"] if "functionCall" in part), {"functionCall": {}}
        )
        if (
            first["functionCall"].get("id", "").endswith(THOUGHT)
            and first.get("thoughtSignature") != SIGNATURE
        ):
            yield "Function call is missing a thought_signature."


_OWN_PROBLEMS = {
    "openai": _openai_problems,
    "openai-responses": _responses_problems,
    "anthropic": _anthropic_problems,
    "gemini": _gemini_problems,
    "bedrock": _bedrock_problems,
}
