"""A registry after loading, as frozen structs.

The first half, up to `Catalog`, is what callers may know, and workers publish it to Redis. The rest says how
tools run (endpoints, code and secret aliases), and stays with the worker and its sandboxes.

Approvals are tied to a hash of the JSON of `Operation`, so give every new field a default: it is left out.
"""

import math
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

from reach_workers.catalog.budgets import Budget
from reach_workers.errors import ReachError

MAX_TOOLS = 10_000
BUILT_IN_PREFIX = "reach."  # of the tools that the platform itself provides
AGENT_PREFIX = "agent."  # of the tools that are agents
PLATFORM = "platform"  # how `share` and people name the registry without a team; in the structs it is ""
BUILT_IN_DIGEST = "built in"

Level = Literal["L1", "L2", "L3"]
UserAuthKind = Literal["token", "user_oauth", "token_exchange"]

_RATE = r"(\d{1,12}(?:\.\d{1,6})?)(?:\s*+(?:/|per)\s*+([1-9]\d{0,10})?\s*+([a-z]+))?"
_LONGEST_PERIOD = 1_000_000 * 86_400  # in seconds, it has the 11 digits that `_RATE` reads
_UNITS = {
    86_400: ("d", "day", "days"),
    3600: ("h", "hr", "hour", "hours"),
    60: ("m", "min", "mins", "minute", "minutes"),
    1: ("s", "sec", "secs", "second", "seconds"),
}


class Definition(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Frozen, and published without its defaults."""


class Rate(Definition, frozen=True, kw_only=True):
    count: int
    seconds: float


class Limits(Definition, frozen=True, kw_only=True):
    concurrency: int | None = None
    rate_limit: tuple[Rate, ...] = ()
    user_rate_limit: tuple[Rate, ...] = ()


def parse_rate(text: str) -> Rate:
    """As a registry or an operator writes it. Raises `ValueError` with words to follow a field's name."""
    if re.match(r"\s*[1-9][0-9]{0,2}\.[0-9]{3}(?![0-9])", text):
        raise ValueError(
            "must be written without a '.' before three digits, which may or may not mean thousands"
        )
    match = re.fullmatch(_RATE, text.strip().lower())
    unit = match and next((seconds for seconds, names in _UNITS.items() if (match[3] or "m") in names), None)
    if not match or not unit or not float(match[1]):
        raise ValueError("must be a rate above zero, such as 10/s, 60/m, 1000/h or 5/10s")
    count, seconds = float(match[1]), int(match[2] or 1) * unit
    whole = max(int(count), 1)
    if (period := seconds * whole / count) > _LONGEST_PERIOD:
        raise ValueError("must have a period of at most a million days")
    return Rate(count=whole, seconds=period)


def read_rate(text: str) -> tuple[Rate, ...]:
    """The `rate_limit` that an operator has typed."""
    try:
        return (parse_rate(text),)
    except ValueError:
        raise ReachError(f"{text!r} is not a rate above zero, such as 10/s, 60/m, 1000/h or 5/10s.") from None


def rate_text(rate: Rate) -> str:
    """In words that `parse_rate` reads back as the same rate."""
    if rate.seconds % 1:
        return _fractional_rate_text(rate)
    unit = next(seconds for seconds in _UNITS if rate.seconds % seconds == 0)
    span = int(rate.seconds // unit)
    return f"{rate.count}/{'' if span == 1 else span}{_UNITS[unit][0]}"


def _fractional_rate_text(rate: Rate) -> str:
    """`1.5/s` is kept as one call in 0.667 seconds. Finds the shortest count that gives this period."""
    for digits, unit in product((1, 2, 4, 6), reversed(_UNITS)):
        count = round(rate.count * unit / rate.seconds, digits)
        if (
            count
            and max(int(count), 1) == rate.count
            and abs(unit * rate.count / count - rate.seconds) < 0.001
        ):
            return f"{count:.{digits}f}/{_UNITS[unit][0]}"
    span = math.ceil(rate.seconds)
    return f"{rate.count * span / rate.seconds:.6f}/{span}s"


def limits_text(limits: Limits, override: Limits | None) -> str:
    parts = {
        "concurrency": limits.concurrency and f"{limits.concurrency:,} at once",
        "rate_limit": " ".join(map(rate_text, limits.rate_limit)),
        "user_rate_limit": " ".join(f"{rate_text(rate)} per user" for rate in limits.user_rate_limit),
    }
    return ", ".join(
        f"{text} (override)" if override and getattr(override, name) else text
        for name, text in parts.items()
        if text
    )


class RetryPolicy(Definition, frozen=True, kw_only=True):
    max_retries: int = 2
    retryable_codes: tuple[int, ...] = (429, 502, 503, 504)
    retry_on_timeout: bool = False
    backoff_seconds: float = 0.2  # doubled for each further retry, with jitter


class Breaker(Definition, frozen=True, kw_only=True):
    failures: int = 5  # in a row; 0 turns the breaker off
    reset_seconds: float = 30


class Tool(Definition, frozen=True, kw_only=True):
    name: str
    description: str = ""
    input_schema: dict[str, Any]  # what a model sees and is checked against: bound arguments are not in it
    upstream_defaults: bool = False  # the schema is imported, so its defaults are shown but never sent
    when_to_use: str = ""
    keywords: tuple[str, ...] = ()
    examples: tuple[str, ...] = ()  # requests that this tool answers
    # For a search, the kinds of id that it must be given and that it returns, within its upstream.
    needs_ids: tuple[str, ...] = ()
    supplies_ids: tuple[str, ...] = ()
    group: str | None = None
    level: Level
    scope: str
    approvers: tuple[str, ...] = ()
    approval_timeout_seconds: float = 86_400
    allowed_roles: tuple[str, ...] = ()
    bind: dict[str, str] = field(default_factory=dict)  # argument -> "user_id" or "agent_id"
    calls: tuple[str, ...] = ()
    hidden: bool = False
    before: tuple[str, ...] = ()  # the names of its guards
    after: tuple[str, ...] = ()
    agent: str | None = None  # the agent that this tool hands its request to
    idempotent: bool = False
    null_clears: bool = False  # as in a PATCH, null means something else than an argument left out
    writes: bool = False  # by its connector's account it may write, whatever its `level` was set to
    upstream: str | None = None
    timeout_seconds: float = 15
    limits: Limits = Limits(concurrency=10)
    per_worker: int | None = None
    max_waiting: int = 10_000
    retry_policy: RetryPolicy = RetryPolicy()
    circuit_breaker: Breaker | None = None  # None: the upstream's breaker, or the default one
    max_chars: int = 4000
    sensitive: tuple[str, ...] = ()
    targets: tuple[str, ...] | None = None  # None: it is not checked; empty: only its links are
    targets_from: Literal["request", "trusted"] = "trusted"
    fallback_targets: tuple[str, ...] = ()
    known_targets: tuple[str, ...] = ()  # values and patterns that always pass
    follows_links: tuple[str, ...] = ()  # globs of the tools in whose results a link may be its target
    trusted: bool | tuple[str, ...] = False  # all of its result, or these fields
    cost: float = 0
    digest: str = ""  # covers the private definition too, with its own code and all helper files
    # Covers just the code that it imports, and is left out if equal to `digest`. Released workers and
    # gateways know only `digest`, so that has to stay as they compute it.
    revision: str = ""
    team: str = ""
    share: tuple[str, ...] | None = None  # globs of the other teams that may call it; None: its upstream's
    auto_approve_from: tuple[str, ...] | None = None  # the same, for those that may waive its approval

    @property
    def built_in(self) -> bool:
        return self.digest == BUILT_IN_DIGEST

    @property
    def version(self) -> str:
        """What a call records as its `digest`, and an approval is tied to."""
        return self.revision or self.digest

    def is_version(self, digest: str) -> bool:
        return digest in (self.version, self.digest)


class Upstream(Definition, frozen=True, kw_only=True):
    limits: Limits = Limits()
    circuit_breaker: Breaker = Breaker()
    team: str = ""
    share: tuple[str, ...] = ()
    auto_approve_from: tuple[str, ...] = ()
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    per_user: UserAuthKind | None = None  # its calls run with their user's own credential
    provider: str | None = None  # then its `AccountProvider.id`


class AutoApproval(Definition, frozen=True, kw_only=True):
    tool: str  # a glob
    when: dict[str, Any] = field(default_factory=dict)  # argument -> JSON Schema


class AgentPolicy(Definition, frozen=True, kw_only=True):
    roles: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    acts_for: tuple[str, ...] = ()
    limits: Limits = Limits()
    auto_approve: tuple[AutoApproval, ...] = ()
    dangerous_tools: tuple[str, ...] = ()
    budgets: tuple[Budget, ...] = ()
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    sends_events: tuple[str, ...] = ()  # globs of event types
    follows_events: tuple[str, ...] = ()
    reads_memory: tuple[str, ...] = ()  # names of shared collections
    shares_memory: tuple[str, ...] = ()
    team: str = ""


class Person(Definition, frozen=True, kw_only=True):
    roles: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    admin: bool = False


class Start(Definition, frozen=True, kw_only=True):
    """A call that the keeper makes."""

    agent: str
    user: str | None = None
    tool: str
    arguments: dict[str, Any] = field(default_factory=dict)
    max_wait: float = 3600  # nobody is there to try again, so it sits out a deploy
    team: str = ""


class Schedule(Start, frozen=True, kw_only=True):
    cron: str
    timezone: str = "UTC"
    catch_up_seconds: float = 3600


class Trigger(Start, frozen=True, kw_only=True):
    event: tuple[str, ...]  # globs of types
    when: dict[str, Any] = field(default_factory=dict)  # field of the event's data -> JSON Schema
    from_event: dict[str, str] = field(default_factory=dict)  # argument -> JMESPath
    prompts: bool = False  # the event follows the `message`


class Source(Definition, frozen=True, kw_only=True):
    """A part of the catalog that is published as one: the access rules, or one file's or upstream's tools."""

    tools: tuple[Tool, ...] = ()
    upstreams: dict[str, Upstream] = field(default_factory=dict)
    roles: dict[str, tuple[str, ...]] = field(default_factory=dict)  # role -> scopes
    agents: dict[str, AgentPolicy] = field(default_factory=dict)
    people: dict[str, Person] = field(default_factory=dict)
    schedules: dict[str, Schedule] = field(default_factory=dict)
    triggers: dict[str, Trigger] = field(default_factory=dict)
    refusal: str | None = None  # why the worker would not run this part's code, and so has none of its tools
    team: str = ""


class Team(NamedTuple):
    """What counts only within one registry."""

    roles: dict[str, tuple[str, ...]]
    people: dict[str, Person]
    refusals: list[str]


class Catalog:
    """All sources as one. Where two define the same name, the later one counts."""

    def __init__(self, sources: list[Source], version: str = "") -> None:
        self.version = version
        self.tools = {tool.name: tool for source in sources for tool in source.tools}
        self.sources = sources
        self.upstreams = {name: each for source in sources for name, each in source.upstreams.items()}
        self.agents = {name: each for source in sources for name, each in source.agents.items()}
        self.schedules = {name: each for source in sources for name, each in source.schedules.items()}
        self.triggers = {name: each for source in sources for name, each in source.triggers.items()}
        self.teams = {source.team: Team({}, {}, []) for source in sources}  # with "", if there is a platform
        for source in sources:
            team = self.teams[source.team]
            team.roles.update(source.roles)
            team.people.update(source.people)
            team.refusals.extend([source.refusal] if source.refusal else [])

    def team(self, name: str) -> Team:
        """An unknown team has no roles and no people, and so grants nothing."""
        return self.teams.get(name) or Team({}, {}, [])

    def team_of_agent(self, agent_id: str | None) -> str:
        agent = self.agents.get(agent_id or "")
        return agent.team if agent else ""


class Code(Definition, frozen=True, kw_only=True):
    """The registry's Python files as they were when it passed its checks.

    A sandbox imports these texts, not the files, so a half-saved edit cannot break a running fleet.
    """

    folder: str  # absolute
    files: dict[str, str]  # path within the folder -> text
    modules: dict[str, str] = field(default_factory=dict)  # those that they import of the project, by path


class ClientCertificate(Definition, frozen=True, kw_only=True):
    """The aliases of the secrets that hold a certificate for mutual TLS."""

    certificate_env: str
    key_env: str | None = None  # without it, the key is in the same secret

    @property
    def secrets(self) -> tuple[str, ...]:
        return (self.certificate_env, self.key_env) if self.key_env else (self.certificate_env,)


class SandboxSpec(Definition, frozen=True, kw_only=True):
    """What one sandbox runs and may reach. Tools with equal specs share a sandbox."""

    name: str  # the tool's or the upstream's
    kind: str  # the module in `sandbox.connectors`
    config: dict[str, Any] = field(default_factory=dict)  # the connector's own
    code: Code | None = None
    exclusive: bool = False  # one process per running call
    per_user: bool = False  # one process per user
    secrets: tuple[str, ...] = ()
    masked: tuple[str, ...] = ()  # values in its settings, or in its tools', to be masked like secrets
    network: tuple[str, ...] = ()  # "host:port"
    read: tuple[str, ...] = ()  # absolute paths
    write: tuple[str, ...] = ()
    reserved: tuple[str, ...] = ()  # other tools' files, which it may not read as the project's data
    base: str = ""  # the folder that the relative paths of a registry start from
    home: str = ""  # what `~` stands for there
    in_home: tuple[str, ...] = ()  # those of `read` and `write` that it finds under its own HOME, as relative
    data_stamp: str = ""  # of the registry's data files, which its code may have read as it was imported
    env: dict[str, str] = field(default_factory=dict)  # for tool code, beside its secrets
    memory_mb: int = 1024


class Shaping(Definition, frozen=True, kw_only=True):
    """From a connector's raw value to the result, in this order."""

    success_when: dict[str, Any] | str | None = None  # path -> expected value, or a JMESPath condition
    result_path: str | None = None
    mask: tuple[str, ...] = ()
    summary_template: str | None = None
    summary_function: str | None = None  # "file.py:function", in the sandbox's `code`
    output_format: tuple[str, ...] = ()


class Operation(Definition, frozen=True, kw_only=True):
    """One tool, as its sandbox needs to know it."""

    tool: Tool
    config: dict[str, Any] = field(default_factory=dict)  # the connector's own
    shaping: Shaping = Shaping()


class Binding(Definition, frozen=True, kw_only=True):
    operation: Operation
    sandbox: SandboxSpec


class SecretSource(Definition, frozen=True, kw_only=True):
    """Where an alias's value is, when not in the variable of that name."""

    store: str  # its entry point's name; see `secret_stores`
    reference: str


MAX_MESSAGE_CHARS = 32_000

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0)]


class Provider(NamedTuple):
    url: str
    url_variable: str
    key_variable: str | None
    extra: str  # of this package, which brings the provider's SDK


PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY", "openai"),
    "anthropic": Provider(
        "https://api.anthropic.com", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "anthropic"
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com", "GEMINI_BASE_URL", "GEMINI_API_KEY", "gemini"
    ),
    "bedrock": Provider(
        "https://bedrock-runtime.{region}.amazonaws.com",
        "BEDROCK_BASE_URL",
        "AWS_BEARER_TOKEN_BEDROCK",
        "bedrock",
    ),
    "mistral": Provider("https://api.mistral.ai", "MISTRAL_BASE_URL", "MISTRAL_API_KEY", "mistral"),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1", "OPENROUTER_BASE_URL", "OPENROUTER_API_KEY", "openai"
    ),
    "deepseek": Provider("https://api.deepseek.com", "DEEPSEEK_BASE_URL", "DEEPSEEK_API_KEY", "openai"),
    "ollama": Provider("http://localhost:11434/v1", "OLLAMA_BASE_URL", None, "openai"),
}
OLLAMA_CONTEXT = 4096  # tokens, unless its server is told otherwise


def agent_defaults(options: Mapping[str, Any]) -> dict[str, int]:
    """The defaults that depend on the provider, for an agent with these options."""
    context = options.get("context_tokens", OLLAMA_CONTEXT)
    if not (str(options.get("model")).strip().lower().startswith("ollama:") and isinstance(context, int)):
        return {}
    return {"context_tokens": context, "max_output_tokens": min(context // 4, 4096)}


class AgentConfig(Definition, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An agent's model, instructions and budgets. They are the same in the registry and in Python."""

    model: str  # "provider:name"
    instructions: str = ""
    stages: tuple[str, ...] = ()
    base_url: str | None = None
    credential_env: str | None = None
    json_mode: bool = False
    context_tokens: Count = 32_000
    max_output_tokens: Count = 4096
    input_price: Amount = 0  # per million tokens
    output_price: Amount = 0
    cache_read_price: Amount | None = None  # in place of `input_price`
    cache_write_price: Amount | None = None
    max_steps: Count = 10  # decisions of the model, in each stage
    max_tokens: Count = 200_000
    max_cost: Amount | None = None
    max_seconds: Annotated[float, Meta(gt=0)] = 300  # waiting for a person does not count
    max_parallel: Count = 3
    recall: bool = True  # if the agent may use memory.search
    recall_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.3
    recall_filter: str | None = None  # a model of the same provider and server
    model_settings: dict[str, Any] = field(default_factory=dict)  # pydantic-ai's
    client_certificate: ClientCertificate | None = None  # only in the fleet

    def __post_init__(self) -> None:
        if self.provider not in PROVIDERS or not self.model_name:
            raise ValueError(
                f"`model` must be a provider and a name, such as openai:NAME or anthropic:NAME, not"
                f" {self.model!r}. The providers are {', '.join(PROVIDERS)}"
            )
        provider, colon, _ = (self.recall_filter or self.model).partition(":")
        if not colon or provider.strip().lower() != self.provider:
            raise ValueError(
                f"`recall_filter` must be {self.provider}:NAME, as it uses the agent's own server"
            )
        if self.max_cost is not None and not (self.input_price or self.output_price):
            raise ValueError("`max_cost` needs `input_price` and `output_price`, per million tokens")
        if self.max_output_tokens * 2 > self.context_tokens:
            raise ValueError("`max_output_tokens` may be at most half of `context_tokens`")

    @property
    def provider(self) -> str:
        return self.model.partition(":")[0].strip().lower()

    @property
    def model_name(self) -> str:
        return self.model.partition(":")[2].strip()

    @property
    def key_variable(self) -> str | None:
        """A provider's own key never goes to a `base_url` unasked."""
        return self.credential_env or (None if self.base_url else PROVIDERS[self.provider].key_variable)

    def url(self, env: Mapping[str, str]) -> str:
        provider = PROVIDERS[self.provider]
        if chosen := self.base_url or env.get(provider.url_variable, "").strip():
            return chosen
        region = (env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or "").strip()
        if "{region}" in provider.url and not region:
            raise ValueError("set AWS_REGION, or give a `base_url`")
        return provider.url.format(region=region)

    def needs_key(self, url: str) -> bool:
        """Whether the address is the provider's own service, which no request gets into without a key."""
        provider = PROVIDERS[self.provider]
        return bool(provider.key_variable) and fnmatchcase(url, provider.url.format(region="*"))
