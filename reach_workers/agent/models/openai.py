"""OpenAI's Chat Completions, which most other servers speak too."""

from collections.abc import Iterator
from typing import Any

import msgspec
import openai

from reach_workers.agent.context import ChatMessage, Prompt
from reach_workers.agent.models import Model, ModelReply, OnText, join_surrogates, streaming
from reach_workers.agent.runs import AgentCall, RunStep
from reach_workers.catalog.names import alias
from reach_workers.client.tools import in_format

_NEWER_LIMIT = "max_completion_tokens"
_REASONING = "reasoning_content"
_SIGNATURE = "extra_content"  # of Gemini's thoughts, without which it refuses the next request


class OpenAI(Model):
    def connect(self, url: str, key: str) -> Any:
        # OpenAI has retired the older name, and many other servers know only that one.
        self._output_limit = _NEWER_LIMIT if ".openai." in url else "max_tokens"
        return openai.AsyncOpenAI(base_url=url, api_key=key)

    async def complete(
        self, prompt: Prompt, on_text: OnText, schema: dict[str, Any] | None = None
    ) -> ModelReply:
        limit = self._output_limit
        options: dict[str, Any] = {limit: self.config.max_output_tokens}
        if prompt.tools:
            options["tools"] = in_format(prompt.tools, "openai")
        if schema:
            options["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": schema},
            }
        try:
            stream = await self.client.chat.completions.create(
                model=self.config.model_name,
                messages=list(_messages(prompt)),
                stream=True,
                stream_options={"include_usage": True},
                **options,
            )
        except openai.BadRequestError as error:
            if limit == _NEWER_LIMIT or _NEWER_LIMIT not in str(error):
                raise
            self._output_limit = _NEWER_LIMIT  # it is OpenAI after all, behind Azure or a proxy
            return await self.complete(prompt, on_text, schema)
        reply = _StreamedReply(on_text)
        with streaming():
            async with stream:
                async for chunk in stream:
                    reply.add(chunk)
            return reply.decision()


class _StreamedReply:
    def __init__(self, on_text: OnText) -> None:
        self._on_text = on_text
        self._step = RunStep()
        self._by_index: dict[int | None, AgentCall] = {}
        self._usage: tuple[int, int] | None = None
        self._ending: str | None = None
        self._refused = False

    def add(self, chunk: Any) -> None:
        if (usage := chunk.usage) and (read := usage.prompt_tokens):
            # Some servers count reasoning only in the total.
            self._usage = read, max(usage.completion_tokens or 0, (usage.total_tokens or 0) - read)
        for choice in (chunk.choices or [])[:1]:
            self._ending = choice.finish_reason or self._ending
            if choice.delta:
                self._add_delta(choice.delta)

    def _add_delta(self, delta: Any) -> None:
        step = self._step
        self._refused |= bool(delta.refusal)
        if text := delta.content or delta.refusal:
            step.text += text
            self._on_text(join_surrogates(text))
        # DeepSeek refuses the next request without it, even where it is empty.
        if isinstance(thought := getattr(delta, _REASONING, None), str):
            step.echo[_REASONING] = step.echo.get(_REASONING, "") + thought
        for piece in delta.tool_calls or ():
            self._add_call(piece)

    def _add_call(self, piece: Any) -> None:
        action, name = self._by_index.get(piece.index), piece.function and piece.function.name
        # Some servers give every call the same index, or neither an index nor an id.
        if action is None or (name and (piece.id != action.id if piece.id else piece.index is None)):
            action = self._by_index[piece.index] = AgentCall(id=piece.id or "", name="", arguments="")
            self._step.actions.append(action)
        action.name = action.name or join_surrogates(name or "")
        action.arguments += (piece.function and piece.function.arguments) or ""
        if signature := getattr(piece, _SIGNATURE, None):
            action.echo = {_SIGNATURE: signature}

    def decision(self) -> ModelReply:
        if not self._ending:
            raise EOFError("The reply has no end.")
        step = self._step
        step.text, step.echo = (
            join_surrogates(step.text),
            {name: join_surrogates(text) for name, text in step.echo.items()},
        )
        for action in step.actions:
            action.arguments = join_surrogates(action.arguments).strip() or "{}"
        return ModelReply(step, self._usage, "refusal" if self._refused else self._ending)


def _messages(prompt: Prompt) -> Iterator[dict[str, Any]]:
    yield {"role": "system", "content": prompt.system}
    for turn in prompt.turns:
        if isinstance(turn, ChatMessage):
            yield {"role": turn.role, "content": turn.text}
        elif turn.actions:
            yield {
                "role": "assistant",
                "content": turn.text or None,
                "tool_calls": [*map(_call, turn.actions)],
                **turn.echo,
            }
            yield from (
                {"role": "tool", "tool_call_id": each.id, "content": each.text} for each in turn.actions
            )
        else:
            yield {"role": "user", "content": turn.correction}


def _call(action: AgentCall) -> dict[str, Any]:
    # Servers refuse a whole request over an earlier call's broken JSON or odd name.
    function = {"name": alias(action.name), "arguments": msgspec.json.encode(action.values).decode()}
    return {"id": action.id, "type": "function", "function": function, **action.echo}


ADAPTER = OpenAI
