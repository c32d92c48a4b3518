"""Anthropic's Messages API."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import anthropic

from reach_workers.agent.context import ChatMessage, Prompt
from reach_workers.agent.models import Model, ModelReply, OnText, join_surrogates, streaming
from reach_workers.agent.runs import AgentCall, RunStep
from reach_workers.catalog.names import alias
from reach_workers.client.formats.provider_schemas import with_real_names
from reach_workers.client.tools import in_format

Block = dict[str, Any]

# Newer models bind their thinking to all that came before it, which the loop changes: it routes tools at each
# step, and summarises. Only those models take the option that drops such thinking, so we wait to be told.
_BOUND = "bound to a different conversation"
_DROP_STALE_THINKING: dict[str, Any] = {
    "extra_headers": {"anthropic-beta": "thinking-binding-controls-2026-08-01"},
    "extra_body": {
        "thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    },
}


class Anthropic(Model):
    _binds_thinking = False

    def connect(self, url: str, key: str) -> Any:
        return anthropic.AsyncAnthropic(base_url=url, api_key=key)

    async def complete(
        self, prompt: Prompt, on_text: OnText, schema: dict[str, Any] | None = None
    ) -> ModelReply:
        has_steps = any(isinstance(each, RunStep) for each in prompt.turns)
        dropping = has_steps and self._binds_thinking
        request = self.client.messages.stream(
            model=self.config.model_name,
            max_tokens=self.config.max_output_tokens,
            system=prompt.system,
            messages=_messages(prompt),
            tools=in_format(prompt.tools, "anthropic") or anthropic.omit,
            **(_DROP_STALE_THINKING if dropping else {}),
        )
        try:
            async with request as stream:
                with streaming():
                    return await _read(stream, on_text)
        except anthropic.BadRequestError as error:
            if dropping or not has_steps or _BOUND not in str(error):
                raise
        self._binds_thinking = True
        return await self.complete(prompt, on_text)


async def _read(stream: Any, on_text: OnText) -> ModelReply:
    # The SDK's own reading of arguments closes whatever the model left open.
    arguments: defaultdict[int, str] = defaultdict(str)
    async for event in stream:
        if event.type == "text":
            on_text(join_surrogates(event.text))
        elif event.type == "content_block_delta" and event.delta.type == "input_json_delta":
            arguments[event.index] += event.delta.partial_json
    message = await stream.get_final_message()
    if not message.stop_reason:
        raise EOFError("The reply has no end.")
    usage = message.usage
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    read = (usage.input_tokens or 0) + cached
    step = _step(message.content, arguments)
    return ModelReply(step, (read, usage.output_tokens) if read else None, message.stop_reason)


def _step(content: list[Any], arguments: dict[int, str]) -> RunStep:
    step = RunStep(text=join_surrogates("".join(block.text for block in content if block.type == "text")))
    for index, block in enumerate(content):
        if block.type == "tool_use":
            values = with_real_names(arguments[index] or block.input)
            text = values if isinstance(values, str) else json.dumps(values, ensure_ascii=False)
            step.actions.append(
                AgentCall(id=block.id, name=join_surrogates(block.name), arguments=join_surrogates(text))
            )
    if any(block.type.endswith("thinking") for block in content):
        said = (block for block in content if block.type != "text" or block.text.strip())
        step.blocks = [
            _text(join_surrogates(each.text)) if each.type == "text" else each.to_dict() for each in said
        ]
    return step


def _messages(prompt: Prompt) -> list[Block]:
    by_role = groupby(_blocks(prompt), key=lambda pair: pair[0])
    return [{"role": role, "content": [block for _, block in pairs]} for role, pairs in by_role]


def _blocks(prompt: Prompt) -> Iterator[tuple[str, Block]]:
    for turn in prompt.turns:
        if isinstance(turn, ChatMessage):
            yield turn.role, _text(turn.text)
        elif turn.actions:
            text = [_text(turn.text)] if turn.text.strip() else []
            said = turn.blocks or [*text, *map(_use, turn.actions)]
            yield from (("assistant", block) for block in said)
            yield from (("user", _result(action)) for action in turn.actions)
        else:
            yield "user", _text(turn.correction)


def _text(text: str) -> Block:
    return {"type": "text", "text": text}


def _use(action: AgentCall) -> Block:
    return {"type": "tool_use", "id": action.id, "name": alias(action.name), "input": action.values}


def _result(action: AgentCall) -> Block:
    failed = action.status == "error"
    return {"type": "tool_result", "tool_use_id": action.id, "content": action.text, "is_error": failed}


ADAPTER = Anthropic
