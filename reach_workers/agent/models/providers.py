"""Connects each provider's prefix to its model class in pydantic-ai, which tracks what the provider wants.

Address and key are always passed in, so that no SDK looks for its own. An SDK is imported when it is used.
"""

import re
import warnings
from collections.abc import Callable
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple, cast
from urllib.parse import urlsplit

import httpx2
import msgspec
from msgspec import Struct
from pydantic import TypeAdapter, ValidationError
from pydantic_ai.models import Model
from pydantic_ai.profiles import ModelProfile, merge_profile
from pydantic_ai.settings import ModelSettings, ThinkingLevel

from reach_workers.catalog.definitions import OLLAMA_CONTEXT, PROVIDERS, AgentConfig
from reach_workers.errors import ConfigError

NO_KEY = "none"  # the SDKs insist on a key
_TIMEOUT = httpx2.Timeout(600, connect=5)  # a model may think for minutes before its first word
_ATTEMPTS = 3


class Server(NamedTuple):
    """Where a model is, and how to get there."""

    url: str
    key: str | None
    http: httpx2.AsyncClient
    certificate: str = ""  # the PEM text that `http` presents, for Bedrock's SDK, which takes no client


def http_client(**options: Any) -> httpx2.AsyncClient:
    """With no limit on connections: each run holds one, and the agent's `concurrency` limits the runs."""
    return httpx2.AsyncClient(timeout=_TIMEOUT, limits=httpx2.Limits(max_connections=None), **options)


def provider_at(config: AgentConfig, url: str) -> str:
    """`openai:` with the address of a provider that has rules of its own gets that provider's rules."""
    address = urlsplit(url)
    if config.provider != "openai":
        return config.provider
    if address.port == urlsplit(PROVIDERS["ollama"].url).port:
        return "ollama"
    hosts = {urlsplit(PROVIDERS[name].url).hostname: name for name in ("deepseek", "openrouter")}
    return hosts.get(address.hostname, "openai")


def connect(config: AgentConfig, server: Server, corrections: dict[str, bool]) -> Model:
    """`corrections` override what pydantic-ai believes about the model."""
    model = _PROVIDERS[provider_at(config, server.url)].connect
    return model(config, server._replace(key=server.key or NO_KEY), _over_defaults(corrections))


def request_settings(config: AgentConfig) -> ModelSettings:
    limit = {"max_tokens": config.max_output_tokens}
    return cast(ModelSettings, {"cache": True} | config.model_settings | limit)


def check_settings(config: AgentConfig) -> None:
    """pydantic-ai passes over a setting that it does not know, so a slip would go unnoticed."""
    module, _, name = _PROVIDERS[config.provider].settings.partition(".")
    known = getattr(import_module(f"pydantic_ai.models.{module}"), name).__annotations__
    for key in config.model_settings:
        if key == "max_tokens":
            raise ConfigError("Set `max_output_tokens`, not `max_tokens` in `model_settings`.")
        if key not in known:
            near = ["thinking"] if "reasoning" in key else get_close_matches(key, known, 1)
            hint = f" Did you mean `{near[0]}`?" if near else ""
            raise ConfigError(f"`model_settings` has no `{key}` for {config.model}.{hint}")
    try:
        TypeAdapter(ThinkingLevel).validate_python(config.model_settings.get("thinking", True), strict=True)
    except ValidationError as error:
        levels = error.errors()[-1]["msg"].removeprefix("Input should be ")
        raise ConfigError(f"`thinking` in `model_settings` must be true, false, {levels}.") from None


_Profile = Callable[[ModelProfile], ModelProfile]


def _over_defaults(facts: dict[str, bool], then: _Profile = lambda profile: profile) -> _Profile:
    return lambda profile: then(merge_profile(profile, cast(ModelProfile, facts)))


def _arguments(server: Server) -> dict[str, Any]:
    return {"base_url": server.url, "api_key": server.key, "http_client": server.http}


def _openai(config: AgentConfig, server: Server, profile: _Profile) -> Model:
    """Responses for OpenAI itself, and Chat Completions, which all compatible servers speak, for the rest."""
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel, OpenAIResponsesModelSettings
    from pydantic_ai.providers.openai import OpenAIProvider

    name, provider = config.model_name, OpenAIProvider(**_arguments(server))
    known = provider.model_profile(name) or {}
    asked = config.model_settings.get("thinking") or config.model_settings.get("openai_reasoning_effort")
    reasons = bool(asked or known.get("thinking_enabled_by_default"))
    refuses_tools = reasons and known.get("openai_chat_function_tools_require_reasoning_off")
    is_openai = (urlsplit(server.url).hostname or "").endswith("api.openai.com")
    if is_openai or (refuses_tools and not config.json_mode):
        # Unlike Chat Completions, this API keeps each conversation unless it is told not to.
        settings = OpenAIResponsesModelSettings(openai_store=False)
        return OpenAIResponsesModel(name, provider=provider, profile=profile, settings=settings)
    facts = {
        # Many compatible servers know only the older name, and would write without a limit.
        "openai_chat_supports_max_completion_tokens": ".openai." in server.url,
        "supports_thinking": bool(asked or known.get("supports_thinking")),
    }
    return OpenAIChatModel(name, provider=provider, profile=_over_defaults(facts, profile))


def _anthropic(config: AgentConfig, server: Server, profile: _Profile) -> Model:
    from pydantic_ai.models.anthropic import AnthropicModel, AnthropicStaleThinkingBlockWarning
    from pydantic_ai.providers.anthropic import AnthropicProvider

    # Newer models bind their thinking to all that came before it, which the loop changes on purpose. With
    # this, a request that is refused for it is sent again, also under a proxy's own name for the model.
    profile = _over_defaults({"anthropic_binds_thinking_blocks": True}, profile)
    warnings.simplefilter("ignore", AnthropicStaleThinkingBlockWarning)
    return AnthropicModel(
        config.model_name, provider=AnthropicProvider(**_arguments(server)), profile=profile
    )


def _gemini(config: AgentConfig, server: Server, profile: _Profile) -> Model:
    from google.genai.types import HttpRetryOptions
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    provider = GoogleProvider(**_arguments(server), retry_options=HttpRetryOptions(attempts=_ATTEMPTS))
    return GoogleModel(config.model_name, provider=provider, profile=profile)


def _bedrock(config: AgentConfig, server: Server, profile: _Profile) -> Model:
    """boto3 finds the proxy in the environment by itself."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    options = Config(
        signature_version=UNSIGNED,  # or boto3 would search the machine and its cloud for credentials
        connect_timeout=_TIMEOUT.connect,
        read_timeout=_TIMEOUT.read,
        retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
        client_cert=_as_file(server.certificate).name if server.certificate else None,
    )
    # The region is in the address. This one would serve only for a signature.
    client = boto3.Session().client("bedrock-runtime", "us-east-1", endpoint_url=server.url, config=options)
    client.meta.events.register(
        "before-send", lambda request, **_: request.headers.update(Authorization=f"Bearer {server.key}")
    )
    provider = BedrockProvider(bedrock_client=client)
    return BedrockConverseModel(config.model_name, provider=provider, profile=profile)


@cache  # which keeps the file, as boto3 reads it for each connection
def _as_file(certificate: str) -> IO[str]:
    file = NamedTemporaryFile("w", encoding="utf-8")  # noqa: SIM115
    print(certificate, file=file, flush=True)
    return file


def _mistral(config: AgentConfig, server: Server, profile: _Profile) -> Model:
    from mistralai.client import Mistral
    from mistralai.client.utils import BackoffStrategy, RetryConfig
    from pydantic_ai.models.mistral import MistralModel
    from pydantic_ai.providers.mistral import MistralProvider

    client = Mistral(
        api_key=server.key,
        server_url=re.sub("/v1/?$", "", server.url),  # the SDK adds it
        async_client=cast(Any, server.http),
        timeout_ms=1000 * int(_TIMEOUT.read or 0),
        retry_config=RetryConfig("backoff", BackoffStrategy(500, 1000, 2, 2000), True),  # in milliseconds
    )
    return MistralModel(config.model_name, provider=MistralProvider(mistral_client=client), profile=profile)


def _openrouter(config: AgentConfig, server: Server, profile: _Profile) -> Model:
    from pydantic_ai.models.openrouter import OpenRouterModel
    from pydantic_ai.providers.openrouter import OpenRouterProvider

    provider = OpenRouterProvider(**_arguments(server))
    return OpenRouterModel(config.model_name, provider=provider, profile=profile)


def _deepseek(config: AgentConfig, server: Server, profile: _Profile) -> Model:
    from pydantic_ai.models.deepseek import DeepSeekChatModel
    from pydantic_ai.providers.deepseek import DeepSeekProvider

    provider = DeepSeekProvider(**_arguments(server))
    return DeepSeekChatModel(config.model_name, provider=provider, profile=profile)


def _ollama(config: AgentConfig, server: Server, profile: _Profile) -> Model:
    from pydantic_ai.models.ollama import OllamaModel
    from pydantic_ai.providers.ollama import OllamaProvider

    provider = OllamaProvider(**_arguments(server._replace(url=f"{_ollama_root(server)}/v1")))
    return OllamaModel(config.model_name, provider=provider, profile=profile)


class _Provider(NamedTuple):
    connect: Callable[[AgentConfig, Server, _Profile], Model]
    settings: str  # the class that lists its settings, under pydantic_ai.models


_PROVIDERS = {
    "openai": _Provider(_openai, "openai.OpenAIResponsesModelSettings"),
    "anthropic": _Provider(_anthropic, "anthropic.AnthropicModelSettings"),
    "gemini": _Provider(_gemini, "google.GoogleModelSettings"),
    "bedrock": _Provider(_bedrock, "bedrock.BedrockModelSettings"),
    "mistral": _Provider(_mistral, "mistral.MistralModelSettings"),
    "openrouter": _Provider(_openrouter, "openrouter.OpenRouterModelSettings"),
    "deepseek": _Provider(_deepseek, "openai.OpenAIChatModelSettings"),
    "ollama": _Provider(_ollama, "openai.OpenAIChatModelSettings"),
}


class _LoadedModel(Struct):
    name: str = ""
    context_length: int | None = None


class _LoadedModels(Struct):
    models: list[_LoadedModel] = []


async def ollama_context(config: AgentConfig, server: Server) -> int | None:
    """The size at which Ollama cuts this model's prompts. None for a model that it does not run itself."""
    headers = {"Authorization": f"Bearer {server.key}"} if server.key else None
    response = await server.http.get(f"{_ollama_root(server)}/api/ps", headers=headers)
    if response.is_client_error:  # a proxy or Ollama's cloud, which offer only the models
        return None
    loaded = msgspec.json.decode(response.raise_for_status().content, type=_LoadedModels).models
    names = (config.model_name.lower(), f"{config.model_name.lower()}:latest")
    return next(
        (each.context_length or OLLAMA_CONTEXT for each in loaded if each.name.lower() in names), None
    )


def _ollama_root(server: Server) -> str:
    return server.url.rstrip("/").removesuffix("/v1")
