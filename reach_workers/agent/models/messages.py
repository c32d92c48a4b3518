"""Translates a prompt into pydantic-ai's messages, and a response into a step of the run."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise

from pydantic import TypeAdapter
from pydantic_ai.messages import (
    InstructionPart,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.tools import ToolDefinition

from reach_workers.agent.context import ChatMessage, Prompt
from reach_workers.agent.runs import AgentCall, RunStep
from reach_workers.catalog.names import alias
from reach_workers.client.formats.provider_schemas import with_real_names
from reach_workers.client.tools import in_format

_RESPONSE = TypeAdapter(ModelResponse)
_LIKE_ANTHROPIC = ("anthropic", "bedrock")


def parameters_of(prompt: Prompt, provider: str) -> ModelRequestParameters:
    if provider in _LIKE_ANTHROPIC:
        entries, key = in_format(prompt.tools, "anthropic"), "input_schema"
    elif provider == "gemini" and prompt.tools:
        entries, key = in_format(prompt.tools, "gemini")[0]["function_declarations"], "parameters_json_schema"
    else:
        entries, key = in_format(prompt.tools, "openai-responses"), "parameters"
    # Not strict, or the model would fill every optional argument with something.
    tools = [
        ToolDefinition(
            name=each["name"], description=each["description"], parameters_json_schema=each[key], strict=False
        )
        for each in entries
    ]
    return ModelRequestParameters(function_tools=tools, instruction_parts=[InstructionPart(prompt.system)])


def messages_of(prompt: Prompt, provider: str, system: str) -> list[ModelMessage]:
    """`system` is pydantic-ai's name for the provider."""
    messages: list[ModelMessage] = []
    for is_reply, group in groupby(
        _items(prompt, provider, system), lambda each: type(each) is ModelResponse
    ):
        items = list(group)
        messages += items if is_reply else [ModelRequest(items)]  # type: ignore[arg-type]
    return messages


def with_reply_after_results(prompt: Prompt) -> Prompt:
    """For a server that refuses a user's message, such as our reminder, right after a tool's result."""
    turns = prompt.turns[:1]
    for before, turn in pairwise(prompt.turns):
        if (
            isinstance(before, RunStep)
            and before.actions
            and not (isinstance(turn, RunStep) and turn.actions)
        ):
            turns.append(ChatMessage("assistant", "OK"))
        turns.append(turn)
    return prompt._replace(turns=turns)


def _items(prompt: Prompt, provider: str, system: str) -> Iterator[ModelResponse | ModelRequestPart]:
    for turn in prompt.turns:
        if isinstance(turn, ChatMessage):
            yield UserPromptPart(turn.text) if turn.role == "user" else ModelResponse([TextPart(turn.text)])
        elif turn.actions:
            yield _response(turn, system)
            for action in turn.actions:
                # Where an API has no flag for an error, pydantic-ai would wrap our JSON in more JSON.
                flagged = action.status == "error" and provider in _LIKE_ANTHROPIC
                yield ToolReturnPart(
                    alias(action.name), action.text, action.id, outcome="failed" if flagged else "success"
                )
        else:
            yield UserPromptPart(turn.correction)


def _response(step: RunStep, system: str) -> ModelResponse:
    """The model's own reply, since providers want their reasoning and signatures back unchanged."""
    if step.response:
        response = _RESPONSE.validate_json(step.response)
    else:
        response = ModelResponse(list(_older_parts(step, system)), provider_name=system)
    actions = iter(step.actions)
    # Servers refuse a whole request over an earlier call's odd name or missing id, and over a blank text.
    parts = [
        _with_usable_name(part, next(actions)) if isinstance(part, ToolCallPart) else part
        for part in response.parts
        if not isinstance(part, TextPart) or part.content.strip()
    ]
    return replace(response, parts=parts)


def _with_usable_name(part: ToolCallPart, action: AgentCall) -> ToolCallPart:
    return replace(part, tool_name=alias(action.name), tool_call_id=action.id)


def _older_parts(step: RunStep, system: str) -> Iterator[ModelResponsePart]:
    """For a step that release 0.1.0 saved, which has `blocks` or `echo` in place of `response`."""
    for field, reasoning in step.echo.items():
        yield ThinkingPart(reasoning, id=field, provider_name=system)
    for block in step.blocks:
        match block["type"]:
            case "thinking":
                yield ThinkingPart(block["thinking"], signature=block["signature"], provider_name=system)
            case "redacted_thinking":
                yield ThinkingPart("", id=block["type"], signature=block["data"], provider_name=system)
            case "text":
                yield TextPart(block["text"])
            case "tool_use":
                yield ToolCallPart(block["name"], block["input"])
    if not step.blocks:
        yield TextPart(step.text)
        for each in step.actions:
            yield ToolCallPart(
                each.name, each.values, provider_name=system, provider_details=each.echo or None
            )


def step_of(response: ModelResponse) -> RunStep:
    stored = join_surrogates(json.dumps(_RESPONSE.dump_python(response), ensure_ascii=False, default=str))
    parts = _RESPONSE.validate_json(stored).parts
    actions = [_action(part) for part in parts if isinstance(part, ToolCallPart)]
    return RunStep(
        text="".join(part.content for part in parts if isinstance(part, TextPart)),
        actions=actions,
        response=stored if actions else "",  # only a step with calls is shown to the model again
        thinking_bytes=sum(len(each.content.encode()) for each in parts if isinstance(each, ThinkingPart)),
    )


def _action(part: ToolCallPart) -> AgentCall:
    """Text is left as the model wrote it: admission says what is wrong with it, and nothing completes it."""
    values = with_real_names(part.args or {})
    text = values.strip() or "{}" if isinstance(values, str) else json.dumps(values, ensure_ascii=False)
    return AgentCall(id=part.tool_call_id, name=part.tool_name, arguments=text)


def join_surrogates(text: str) -> str:
    """A stream may part a surrogate pair, and half of one cannot be encoded."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
