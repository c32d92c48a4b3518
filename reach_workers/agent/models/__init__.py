"""The interface to a model. Each provider's module exports its subclass of `Model` as `ADAPTER`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from importlib import import_module
from itertools import groupby
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import Struct

from reach_workers.agent.context import ChatMessage, Prompt
from reach_workers.agent.runs import AgentCall, RunStep
from reach_workers.catalog.definitions import AgentConfig
from reach_workers.catalog.schemas import properties, required
from reach_workers.client.formats.messages import is_finished, is_out_of_room
from reach_workers.client.transport import ToolInfo
from reach_workers.errors import ConfigError, ReachError, install_command
from reach_workers.results.masking import Scrubber
from reach_workers.results.summary import json_text

OnText = Callable[[str], None]

NO_KEY = "none"  # the SDKs insist on a key, and would otherwise look for one themselves
_ERROR_CHARS = 500
_RETRY_SECONDS = (0.25, 1.0)


class ModelFailed(ReachError):
    """The model's server refused, broke off or was away, also after the SDK's own retries."""


class StreamInterrupted(Exception):
    """The server accepted the request and then failed, which the SDKs do not retry."""


class ModelReply(NamedTuple):
    step: RunStep
    usage: tuple[int, int] | None  # tokens read and written
    ending: str  # in the provider's words

    @property
    def cut_off(self) -> bool:
        return is_out_of_room(self.ending)

    @property
    def failed(self) -> bool:
        """Refused, filtered, paused, or ended in a way that we do not know to be safe."""
        return not (self.cut_off or is_finished(self.ending))


class Model(ABC):
    """Belongs to the event loop that first uses it."""

    def __init__(self, config: AgentConfig, url: str, key: str | None) -> None:
        self.config = config
        self.client = self.connect(url, key or NO_KEY)
        self._scrubber = Scrubber([key] if key else [])

    async def decide(self, prompt: Prompt, on_text: OnText) -> ModelReply:
        """Raises `ModelFailed`."""
        try:
            decision = await self._persist(prompt, on_text)
        except Exception as error:  # noqa: BLE001 - besides its own errors, an SDK lets through those of its libraries
            cause = self._scrubber.text(f"{type(error).__name__}: {error}")
            raise ModelFailed(
                f"The model {self.config.model} failed. {join_surrogates(cause)[:_ERROR_CHARS]}"
            ) from None
        if not (decision.step.text.strip() or decision.step.actions or decision.step.correction):
            decision.step.correction = "Your reply was empty. Call a tool, or answer the user."
        return decision

    async def _persist(self, prompt: Prompt, on_text: OnText) -> ModelReply:
        """Asks again after a broken stream, unless the user has seen some of its text."""

        def show(text: str) -> None:
            pauses.clear()
            on_text(text)

        ask = partial(_ask_in_json, self) if self.config.json_mode else self.complete
        pauses = list(_RETRY_SECONDS)
        while True:
            try:
                return await ask(prompt, show)
            except StreamInterrupted:
                if not pauses:
                    raise
                await asyncio.sleep(pauses.pop(0))

    def sibling(self, model: str) -> Self:
        """Another model behind the same client, for plain text."""
        other = copy(self)
        other.config = msgspec.structs.replace(self.config, model=model, json_mode=False)
        return other

    async def close(self) -> None:
        await self.client.close()

    @abstractmethod
    def connect(self, url: str, key: str) -> Any: ...

    @abstractmethod
    async def complete(
        self, prompt: Prompt, on_text: OnText, schema: dict[str, Any] | None = None
    ) -> ModelReply:
        """One streamed reply. A server that can, holds its text to the `schema`."""


def adapter(config: AgentConfig) -> Callable[[AgentConfig, str, str | None], Model]:
    try:
        found: type[Model] = import_module(f"{__name__}.{config.provider}").ADAPTER
    except ModuleNotFoundError as error:
        advice = install_command(config.provider)
        raise ConfigError(f"The model {config.model} needs the package {error.name}: {advice}") from None
    return found


@contextmanager
def streaming() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - an SDK's stream raises its libraries' errors too
        # Anthropic's SDK goes on to quote a call's arguments, which may be sensitive.
        raise StreamInterrupted(str(error).partition(". JSON: ")[0] or type(error).__name__) from None


def join_surrogates(text: str) -> str:
    """A stream may part a surrogate pair, and half of one cannot be encoded."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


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


async def _ask_in_json(model: Model, prompt: Prompt, on_text: OnText) -> ModelReply:
    """Tool calling for a model that has none: the tools are described in words, and it replies in JSON."""
    tools = "\n".join(map(_described, prompt.tools)) or "none"
    system = f"{prompt.system}\n\nYour tools:\n{tools}\n\n{_JSON_FORMAT}"
    schema = _schema(prompt.tools, model.config.max_parallel)
    decision = await model.complete(Prompt(system, _alternating(prompt), []), lambda _: None, schema)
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
