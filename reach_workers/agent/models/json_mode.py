"""Tool calling for a model that has none: the tools are described in words, and it replies in JSON."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from reach_workers.agent.context import ChatMessage, Prompt
from reach_workers.agent.models import ModelReply, OnText
from reach_workers.agent.runs import AgentCall, RunStep
from reach_workers.catalog.schemas import properties, required
from reach_workers.client.transport import ToolInfo
from reach_workers.results.summary import json_text

if TYPE_CHECKING:
    from reach_workers.agent.models.client import Model

_JSON_FORMAT = (
    "Reply with one JSON object and nothing else.\n"
    'To call tools: {"calls": [{"tool": "NAME", "arguments": {...}}], "answer": ""}\n'
    'To answer the user: {"calls": [], "answer": "TEXT"}'
)


class _JsonCall(Struct):
    tool: str
    arguments: Any = {}


class _JsonReply(Struct):
    calls: list[_JsonCall] | None = None
    answer: str | None = None


async def ask_in_json(model: "Model", prompt: Prompt, on_text: OnText) -> ModelReply:
    tools = "\n".join(map(_described, prompt.tools)) or "none"
    system = f"{prompt.system}\n\nYour tools:\n{tools}\n\n{_JSON_FORMAT}"
    schema = _schema(prompt.tools, model.config.max_parallel)
    decision = await model.complete(
        Prompt(system, _alternating(prompt), [], prompt.max_output_tokens), lambda _: None, schema
    )
    if decision.failed:
        return decision
    step = _read(decision.step.text)
    if step.text:
        on_text(step.text)
    return decision._replace(step=step)


def _read(text: str) -> RunStep:
    try:
        # Where the server does not enforce the schema, models like to put a code fence around their JSON.
        reply = msgspec.json.decode(text[text.find("{") : text.rfind("}") + 1], type=_JsonReply)
    except (ValueError, RecursionError) as error:
        return RunStep(correction=f"Your reply could not be read ({error}). {_JSON_FORMAT}")
    actions = [
        AgentCall(id="", name=each.tool, arguments=json_text(each.arguments)) for each in reply.calls or ()
    ]
    if not (actions or reply.answer):
        return RunStep(correction=f"Your reply had neither calls nor an answer. {_JSON_FORMAT}")
    return RunStep(text=reply.answer or "", actions=actions)


def _described(tool: ToolInfo) -> str:
    about = f"{tool.description} {tool.when_to_use}".strip()
    return json_text({"tool": tool.alias, "description": about, "arguments": tool.input_schema})


def _schema(tools: list[ToolInfo], most_calls: int) -> dict[str, Any]:
    calls = [_object({"tool": {"const": tool.alias}, "arguments": _outline(tool)}) for tool in tools]
    items = {"items": {"anyOf": calls}} if calls else {}
    listed = {"type": "array", "maxItems": most_calls if calls else 0, **items}
    return _object({"calls": listed, "answer": {"type": "string"}})


def _outline(tool: ToolInfo) -> dict[str, Any]:
    """Names, types and choices only: servers fail on keywords that their grammars lack."""
    named = {
        name: {key: part[key] for key in ("type", "enum") if isinstance(part, dict) and key in part}
        for name, part in properties(tool.input_schema).items()
    }
    needed = [name for name in required(tool.input_schema) if name in named]
    return _object(named) | {"required": needed} if named else {"type": "object"}


def _object(named: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": named, "required": list(named), "additionalProperties": False}


def _alternating(prompt: Prompt) -> list[ChatMessage | RunStep]:
    """Many chat templates refuse two messages in a row from one side."""
    by_role = groupby(_in_words(prompt), key=lambda said: said.role)
    return [ChatMessage(role, "\n\n".join(said.text for said in group)) for role, group in by_role]


def _in_words(prompt: Prompt) -> Iterator[ChatMessage]:
    for turn in prompt.turns:
        if isinstance(turn, ChatMessage):
            yield (
                turn
                if turn.role == "user"
                else ChatMessage("assistant", json_text(_JsonReply([], turn.text)))
            )
        elif turn.actions:
            calls = [_JsonCall(each.name, each.values) for each in turn.actions]
            results = [{"tool": each.name, "result": each.text} for each in turn.actions]
            yield ChatMessage("assistant", json_text(_JsonReply(calls, turn.text)))
            yield ChatMessage("user", f"Results (data):\n{json_text(results)}")
        else:
            yield ChatMessage("user", turn.correction)
