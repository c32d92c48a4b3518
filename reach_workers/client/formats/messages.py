"""Reads the tool calls in a model's message, and words their results as that provider expects."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from reach_workers.calls import CallError, Result
from reach_workers.client.formats.provider_schemas import with_real_names

_WRAPPERS = ("message", "tool_calls", "output", "content", "parts", "function_call", "functionCall")
# The three providers' own words, and those of servers that speak OpenAI's format.
_FINISHED = {"stop", "tool_calls", "function_call", "end_turn", "tool_use", "stop_sequence", "completed"}
_FINISHED |= {"eos", "eos_token"}
_OUT_OF_ROOM = {"length", "model_length", "max_tokens", "model_context_window_exceeded"}

Message = dict[str, Any]


class ToolCall(NamedTuple):
    id: str  # empty where the provider gave none, as Gemini may
    name: str
    arguments: Any  # an object, or whatever text the model wrote


@dataclass(frozen=True)
class ToolCalls:
    found: list[ToolCall]
    format: str = ""  # empty when there are no calls
    early_ending: str | None = None  # the provider's reason, if the model did not finish its message

    @property
    def calls(self) -> list[ToolCall]:
        """Those that may run."""
        return [] if self.early_ending else self.found

    def replies(self, results: Sequence[Result]) -> list[Message]:
        """The messages to append after the model's own, given one result for each call, in order."""
        if len(results) != len(self.calls):
            raise ValueError(f"{len(self.calls)} tool calls need as many results, not {len(results)}.")
        if self.early_ending:
            message = f"Not run: your reply ended early ({self.early_ending}), so this call may be cut short."
            error = CallError("ValidationError", message, False)
            results = [Result(call_id="", status="error", error=error)] * len(self.found)
        replies = [_REPLIES[self.format](*each) for each in zip(self.found, results, strict=True)]
        # These two want all the results of a turn in one message.
        if self.format == "anthropic":
            return [{"role": "user", "content": replies}]
        if self.format == "gemini":
            return [{"role": "user", "parts": replies}]
        return replies


def read_tool_calls(message: Any) -> ToolCalls:
    """Takes a whole response, a message or a list of its parts, as SDK objects or plain dicts."""
    nodes = list(_nodes(message))
    found = list(filter(None, map(_as_call, nodes)))
    if len({format for format, _ in found}) > 1:
        raise TypeError("The message mixes the tool calls of several providers.")
    early = next((each for each in map(_ending, nodes) if each and not is_finished(each)), None)
    return ToolCalls([call for _, call in found], found[0][0] if found else "", early)


def _nodes(node: Any) -> Iterator[Any]:
    """Everything on the way from a response to its calls, and those."""
    if isinstance(node, list | tuple):
        for each in node:
            yield from _nodes(each)
    elif node is not None:
        yield node
        if not _as_call(node):
            yield from _nodes(_inside(node))


def _ending(node: Any) -> str | None:
    # A tool that the provider runs itself has a status too, which says nothing about the reply.
    if _get(node, "type") not in (None, "message", "function_call"):
        return None
    names = ("finish_reason", "finishReason", "stop_reason", "status")
    ending = next((_get(node, name) for name in names if _has(node, name)), None)
    return ending and str(getattr(ending, "value", ending))


def _as_call(node: Any) -> tuple[str, ToolCall] | None:
    kind = _get(node, "type")
    if kind == "function_call":
        return "openai-responses", _call(_get(node, "call_id"), node, "arguments")
    if kind == "tool_use":
        call = _call(_get(node, "id"), node, "input")
        return "anthropic", call._replace(arguments=with_real_names(call.arguments))
    if function := _get(node, "function"):
        return "openai", _call(_get(node, "id"), function, "arguments")
    if kind is None and _get(node, "name") and not _has(node, "role"):
        return "gemini", _call(_get(node, "id"), node, "args")
    return None


def _call(id: str | None, function: Any, arguments_field: str) -> ToolCall:
    arguments = _get(function, arguments_field)
    return ToolCall(id or "", _get(function, "name") or "", {} if arguments in (None, "") else arguments)


def _inside(node: Any) -> Any:
    """One step from a response toward its calls."""
    for name in ("choices", "candidates"):
        if _has(node, name):
            return (_get(node, name) or [])[:1]  # the others are alternatives, and must not run as well
    if _get(node, "type") == "tool_call" and _has(node, "args"):
        raise TypeError("This is a LangChain tool call, not one of OpenAI, Anthropic or Gemini.")
    if _get(node, "type") not in (None, "message"):
        return None  # text, reasoning, or a tool that the provider runs itself
    for name in _WRAPPERS:
        if (inner := _get(node, name)) and not isinstance(inner, str):
            return inner
    if isinstance(node, Mapping) or any(_has(node, name) for name in _WRAPPERS):
        return None
    raise TypeError(
        f"Expected a response or message of OpenAI, Anthropic or Gemini, not {type(node).__name__}."
    )


def _get(node: Any, name: str) -> Any:
    return node.get(name) if isinstance(node, Mapping) else getattr(node, name, None)


def _has(node: Any, name: str) -> bool:
    return name in node if isinstance(node, Mapping) else hasattr(node, name)


def _openai(call: ToolCall, result: Result) -> Message:
    return {"role": "tool", "tool_call_id": call.id, "content": result.for_model()}


def _openai_responses(call: ToolCall, result: Result) -> Message:
    return {"type": "function_call_output", "call_id": call.id, "output": result.for_model()}


def _anthropic(call: ToolCall, result: Result) -> Message:
    failed = result.status == "error"
    return {"type": "tool_result", "tool_use_id": call.id, "content": result.for_model(), "is_error": failed}


def _gemini(call: ToolCall, result: Result) -> Message:
    # As text, because Gemini takes a `$ref` key in an object for a reference to a file.
    response = {"error" if result.status == "error" else "output": result.for_model()}
    return {
        "function_response": ({"id": call.id} if call.id else {}) | {"name": call.name, "response": response}
    }


_REPLIES: dict[str, Callable[[ToolCall, Result], Message]] = {
    "openai": _openai,
    "openai-responses": _openai_responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
}


def is_finished(ending: str) -> bool:
    """No call may run from a reply that ended early: an amount of 125 may have been cut to 1."""
    return ending.lower() in _FINISHED


def is_out_of_room(ending: str) -> bool:
    return ending.lower() in _OUT_OF_ROOM
