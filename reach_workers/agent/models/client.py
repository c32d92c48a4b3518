"""Asks a model for its next step, through pydantic-ai's direct requests."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import httpx2
import msgspec
from pydantic import ValidationError
from pydantic_ai.direct import model_request_stream
from pydantic_ai.exceptions import AgentRunError, ModelEmptyResponseError, ModelHTTPError, UserError
from pydantic_ai.messages import ModelResponse, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition

from reach_workers.agent.context import Prompt
from reach_workers.agent.models import ModelFailed, ModelReply, OnText, Usage, providers
from reach_workers.agent.models.json_mode import ask_in_json
from reach_workers.agent.models.messages import (
    join_surrogates,
    messages_of,
    parameters_of,
    step_of,
    with_reply_after_results,
)
from reach_workers.agent.models.providers import Server
from reach_workers.catalog.definitions import OLLAMA_CONTEXT, AgentConfig
from reach_workers.client.formats.messages import is_out_of_room
from reach_workers.results.masking import Scrubber

_ERROR_CHARS = 500
_RETRY_SECONDS = (0.25, 1.0)
# An address does not tell which server is behind it. One whose 400 has the word gets the other form.
_CORRECTIONS = {
    "max_completion_tokens": {"openai_chat_supports_max_completion_tokens": True},
    "response_format": {"supports_json_schema_output": False},
    "after role 'tool'": {"wants_reply_after_results": True},  # Mistral's rule, which vLLM applies too
}


class _StreamBroke(ModelFailed):
    """The server accepted the request and then failed, which the SDKs do not retry."""

    may_be_billed = True


class Model:
    """Belongs to the event loop that first uses it."""

    def __init__(self, config: AgentConfig, server: Server) -> None:
        self.config = config
        self._server = server
        self._provider = providers.provider_at(config, server.url)
        self._scrubber = Scrubber([server.key] if server.key else [])
        self._corrections: dict[str, bool] = {}
        self._model = providers.connect(config, server, self._corrections)

    def sibling(self, model: str) -> Self:
        """Another model of the same server, for plain text."""
        config = msgspec.structs.replace(self.config, model=model, json_mode=False, model_settings={})
        return type(self)(config, self._server)

    async def close(self) -> None:
        await self._server.http.aclose()

    async def decide(self, prompt: Prompt, on_text: OnText) -> ModelReply:
        """Raises `ModelFailed`. A broken stream is asked for again, unless some of its text was shown."""

        def show(text: str) -> None:
            pauses.clear()
            on_text(text)

        ask = partial(ask_in_json, self) if self.config.json_mode else self.complete
        pauses = list(_RETRY_SECONDS)
        while True:
            try:
                reply = await ask(prompt, show)
                break
            except _StreamBroke:
                if not pauses:
                    raise
                await asyncio.sleep(pauses.pop(0))
        if not (reply.step.text.strip() or reply.step.actions or reply.step.correction):
            reply.step.correction = "Your reply was empty. Call a tool, or answer the user."
        return reply

    async def complete(
        self, prompt: Prompt, on_text: OnText, schema: dict[str, Any] | None = None
    ) -> ModelReply:
        """One streamed reply. A server that can, holds its text to the `schema`."""
        with self._reported_as(ModelFailed):
            try:
                response = await self._stream(prompt, on_text, schema)
            except ModelHTTPError as error:
                if not self._correct(error):
                    raise
                return await self.complete(prompt, on_text, schema)
            if self._provider == "ollama":
                await self._check_nothing_was_cut(prompt)
        used = response.usage
        usage = Usage(used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens)
        return ModelReply(step_of(response), usage if usage.read else None, self._ending(response))

    async def _stream(self, prompt: Prompt, on_text: OnText, schema: dict[str, Any] | None) -> ModelResponse:
        parameters, settings = parameters_of(prompt, self._provider), providers.request_settings(self.config)
        if prompt.max_output_tokens:
            settings["max_tokens"] = prompt.max_output_tokens
        if self._corrections.get("wants_reply_after_results"):
            prompt = with_reply_after_results(prompt)
        if schema:
            self._ask_for_json(parameters, schema)
        async with model_request_stream(
            self._model,
            messages_of(prompt, self._provider, self._model.system),
            model_settings=settings,
            model_request_parameters=parameters,
            instrument=False,  # its spans would hold prompts and results, unmasked
        ) as stream:
            with self._reported_as(_StreamBroke):
                async for event in stream:
                    match event:
                        case (
                            PartStartEvent(part=TextPart(content=text))
                            | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                        ) if text:
                            on_text(join_surrogates(text))
            return stream.get()

    def _ask_for_json(self, parameters: ModelRequestParameters, schema: dict[str, Any]) -> None:
        """Anthropic's and Google's own schema modes refuse the open objects that arguments may be."""
        if self._provider not in ("anthropic", "bedrock", "gemini"):
            native = self._model.profile.get("supports_json_schema_output")
            parameters.output_mode = "native" if native else "prompted"
            parameters.output_object = OutputObjectDefinition(schema, "reply", strict=False)
            parameters.prompted_output_template = False  # the prompt describes the format already

    def _correct(self, error: ModelHTTPError) -> bool:
        """Whether the refusal has taught us something new about the server."""
        found = (facts for word, facts in _CORRECTIONS.items() if word in str(error.body))
        facts = next((each for each in found if each.keys() - self._corrections.keys()), None)
        if error.status_code != 400 or not facts:
            return False
        self._corrections = self._corrections | facts
        self._model = providers.connect(self.config, self._server, self._corrections)
        return True

    async def _check_nothing_was_cut(self, prompt: Prompt) -> None:
        """Ollama drops the start of a long prompt without a word, and a request cannot raise its limit."""
        if prompt.tokens <= OLLAMA_CONTEXT:
            return
        try:
            size = await providers.ollama_context(self.config, self._server)
        except msgspec.DecodeError as error:
            raise self._failure(ModelFailed, f"Its list of models is unreadable: {error}") from None
        if size and prompt.tokens > size:
            raise self._failure(
                ModelFailed,
                f"Ollama cuts its context at {size:,} tokens, and the prompt has about {prompt.tokens:,}. "
                f"Start it with OLLAMA_CONTEXT_LENGTH={self.config.context_tokens}, "
                "or lower `context_tokens`.",
            )

    def _ending(self, response: ModelResponse) -> str:
        """pydantic-ai reads a stream that just stops as finished, so the provider must give a reason."""
        reason, said = response.finish_reason, (response.provider_details or {}).get("finish_reason")
        if not said and reason != "content_filter":
            raise self._failure(_StreamBroke, "The reply has no end.")
        # OpenRouter may say `tool_calls` of a reply that its own provider says was cut off.
        if reason is None or response.state == "suspended" or is_out_of_room(str(said)):
            return str(said)
        # Any other word of the provider's is only shown: OpenRouter passes on those of many others.
        words = {"stop": "stop", "tool_call": "tool_calls", "length": "length"}
        return words.get(reason) or (f"{reason}: {said}" if said and said != reason else reason)

    @contextmanager
    def _reported_as(self, kind: type[ModelFailed]) -> Iterator[None]:
        """Only the errors of the model and of the way to it. Any other is a fault of ours."""
        try:
            yield
        except (AgentRunError, UserError, ValidationError, httpx2.HTTPError) as error:
            # The first event is read while the stream is opened, so this may be a break as well.
            broke = isinstance(error, ModelEmptyResponseError) or getattr(error, "in_stream", False)
            raise self._failure(_StreamBroke if broke else kind, f"{type(error).__name__}: {error}") from None

    def _failure(self, kind: type[ModelFailed], cause: str) -> ModelFailed:
        cause = join_surrogates(self._scrubber.text(cause))[:_ERROR_CHARS]
        return kind(f"The model {self.config.model} failed. {cause}")
