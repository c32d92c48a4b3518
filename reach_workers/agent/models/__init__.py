"""Model adapters. The module named by a brief's provider exports its class as `ADAPTER`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, Self

import msgspec

from reach_workers.agent.context import Prompt
from reach_workers.agent.runs import Step
from reach_workers.catalog.definitions import AgentConfig
from reach_workers.client.formats.messages import is_finished, is_out_of_room
from reach_workers.errors import ConfigError, ReachError, install_command
from reach_workers.results.secrets import Scrubber

OnText = Callable[[str], None]

NO_KEY = "none"  # the SDKs insist on a key, and would otherwise look for one themselves
_ERROR_CHARS = 500
_RETRY_SECONDS = (0.25, 1.0)


class ModelFailed(ReachError):
    """The model's server refused, broke off or was away, also after the SDK's own retries."""


class StreamBroke(Exception):
    """The server accepted the request and then failed, which the SDKs do not retry."""


class Decision(NamedTuple):
    step: Step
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

    def __init__(self, brief: AgentConfig, url: str, key: str | None) -> None:
        self.brief = brief
        self.client = self.connect(url, key or NO_KEY)
        self._scrubber = Scrubber([key] if key else [])

    async def decide(self, prompt: Prompt, on_text: OnText) -> Decision:
        """Raises `ModelFailed`."""
        try:
            decision = await self._persist(prompt, on_text)
        except Exception as error:  # besides its own errors, an SDK lets through those of its libraries
            cause = self._scrubber.text(f"{type(error).__name__}: {error}")
            raise ModelFailed(f"The model {self.brief.model} failed. {whole(cause)[:_ERROR_CHARS]}") from None
        if not (decision.step.text.strip() or decision.step.actions or decision.step.correction):
            decision.step.correction = "Your reply was empty. Call a tool, or answer the user."
        return decision

    async def _persist(self, prompt: Prompt, on_text: OnText) -> Decision:
        """Asks again after a broken stream, unless the user has seen some of its text."""
        from reach_workers.agent.models import json_mode

        def show(text: str) -> None:
            pauses.clear()
            on_text(text)

        ask = partial(json_mode.decide, self) if self.brief.json_mode else self.complete
        pauses = list(_RETRY_SECONDS)
        while True:
            try:
                return await ask(prompt, show)
            except StreamBroke:
                if not pauses:
                    raise
                await asyncio.sleep(pauses.pop(0))

    def sibling(self, model: str) -> Self:
        """Another model behind the same client, for plain text."""
        other = copy(self)
        other.brief = msgspec.structs.replace(self.brief, model=model, json_mode=False)
        return other

    async def close(self) -> None:
        await self.client.close()

    @abstractmethod
    def connect(self, url: str, key: str) -> Any: ...

    @abstractmethod
    async def complete(
        self, prompt: Prompt, on_text: OnText, schema: dict[str, Any] | None = None
    ) -> Decision:
        """One streamed reply. A server that can, holds its text to the `schema`."""


def adapter(brief: AgentConfig) -> Callable[[AgentConfig, str, str | None], Model]:
    try:
        found: type[Model] = import_module(f"{__name__}.{brief.provider}").ADAPTER
    except ModuleNotFoundError as error:
        advice = install_command(brief.provider)
        raise ConfigError(f"The model {brief.model} needs the package {error.name}: {advice}") from None
    return found


@contextmanager
def streaming() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Anthropic's SDK goes on to quote a call's arguments, which may be sensitive.
        raise StreamBroke(str(error).partition(". JSON: ")[0] or type(error).__name__) from None


def whole(text: str) -> str:
    """A stream may part a surrogate pair, and half of one cannot be encoded."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
