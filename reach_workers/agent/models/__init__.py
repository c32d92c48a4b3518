"""What the loop gets from a model. Only `model_class` imports pydantic-ai, which is slow to load."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from reach_workers.agent.runs import RunStep
from reach_workers.catalog.definitions import PROVIDERS, AgentConfig
from reach_workers.client.formats.messages import is_finished, is_out_of_room
from reach_workers.errors import ConfigError, ReachError, install_command

if TYPE_CHECKING:
    from reach_workers.agent.models.client import Model

OnText = Callable[[str], None]


class ModelFailed(ReachError):
    """The model's server refused, broke off or was away, also after retries."""

    may_be_billed = False


def cache_write_price(config: AgentConfig) -> float:
    """Unless it is given, the premium that Anthropic and OpenAI charge for the cache's lifetime."""
    if config.cache_write_price is not None:
        return config.cache_write_price
    settings = repr(config.model_settings)  # each provider has keys of its own for the lifetime, some nested
    return config.input_price * (2.5 if "'12h'" in settings else 2 if "'1h'" in settings else 1.25)


class Usage(NamedTuple):
    read: int
    written: int
    from_cache: int = 0  # of those read
    into_cache: int = 0  # likewise

    def cost(self, config: AgentConfig) -> float:
        cached = (self.from_cache, config.cache_read_price), (self.into_cache, cache_write_price(config))
        change = sum(tokens * (price - config.input_price) for tokens, price in cached if price is not None)
        return (self.read * config.input_price + change + self.written * config.output_price) / 1e6


class ModelReply(NamedTuple):
    step: RunStep
    usage: Usage | None
    ending: str

    @property
    def cut_off(self) -> bool:
        return is_out_of_room(self.ending)

    @property
    def failed(self) -> bool:
        """Refused, filtered, paused, or ended in a way that we do not know to be safe."""
        return not (self.cut_off or is_finished(self.ending))


def model_class(config: AgentConfig) -> type["Model"]:
    """Raises `ConfigError` if the provider's extra is missing, or if `model_settings` does not suit it."""
    try:
        from reach_workers.agent.models import client, providers

        providers.check_settings(config)  # which imports the provider's SDK
    except ImportError as error:
        advice = install_command(PROVIDERS[config.provider].extra)
        # pydantic-ai wraps the error in advice to install an extra of its own.
        missing = error.name or getattr(error.__cause__, "name", None) or error
        raise ConfigError(f"The model {config.model} needs a package ({missing}): {advice}") from None
    return client.Model
