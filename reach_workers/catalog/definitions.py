"""What callers may know about tools and access. Workers publish this part of a registry to Redis."""

from typing import Any, Literal

from msgspec import Struct, field

MAX_TOOLS = 10_000
BUILT_IN_PREFIX = "reach."  # of the tools that the platform itself provides
AGENT_PREFIX = "agent."  # of the tools that are agents

Level = Literal["L1", "L2", "L3"]


class Definition(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Frozen, and published without its defaults."""


class Rate(Definition, frozen=True, kw_only=True):
    count: int
    seconds: float


class Limits(Definition, frozen=True, kw_only=True):
    concurrency: int | None = None
    rate_limit: tuple[Rate, ...] = ()
    user_rate_limit: tuple[Rate, ...] = ()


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
    group: str | None = None
    level: Level
    scope: str
    approvers: tuple[str, ...] = ()
    approval_timeout_seconds: float = 86_400
    allowed_roles: tuple[str, ...] = ()
    bind: dict[str, str] = field(default_factory=dict)  # argument -> "user_id" or "agent_id"
    calls: tuple[str, ...] = ()
    hidden: bool = False
    agent: str | None = None  # the agent that this tool hands its request to
    idempotent: bool = False
    upstream: str | None = None
    timeout_seconds: float = 15
    limits: Limits = Limits(concurrency=10)
    per_worker: int | None = None
    max_waiting: int = 10_000
    retry_policy: RetryPolicy = RetryPolicy()
    circuit_breaker: Breaker | None = None  # None: the upstream's breaker, or the default one
    max_chars: int = 4000
    sensitive: tuple[str, ...] = ()
    cost: float = 0
    digest: str = ""  # covers the private definition too, code included: an approval is tied to it


class Upstream(Definition, frozen=True, kw_only=True):
    limits: Limits = Limits()
    circuit_breaker: Breaker = Breaker()


class AutoApproval(Definition, frozen=True, kw_only=True):
    tool: str  # a glob
    when: dict[str, Any] = field(default_factory=dict)  # argument -> JSON Schema


class Agent(Definition, frozen=True, kw_only=True):
    roles: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    acts_for: tuple[str, ...] = ()
    limits: Limits = Limits()
    auto_approve: tuple[AutoApproval, ...] = ()
    dangerous_tools: tuple[str, ...] = ()
    sends_events: tuple[str, ...] = ()  # globs of event types
    follows_events: tuple[str, ...] = ()
    reads_memory: tuple[str, ...] = ()  # names of shared collections
    shares_memory: tuple[str, ...] = ()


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
    agents: dict[str, Agent] = field(default_factory=dict)
    people: dict[str, Person] = field(default_factory=dict)
    schedules: dict[str, Schedule] = field(default_factory=dict)
    triggers: dict[str, Trigger] = field(default_factory=dict)


class Catalog:
    """All sources as one. Where two define the same name, the later one counts."""

    def __init__(self, sources: list[Source], version: str = "") -> None:
        self.version = version
        self.tools = {tool.name: tool for source in sources for tool in source.tools}
        self.upstreams = {name: each for source in sources for name, each in source.upstreams.items()}
        self.roles = {name: each for source in sources for name, each in source.roles.items()}
        self.agents = {name: each for source in sources for name, each in source.agents.items()}
        self.people = {name: each for source in sources for name, each in source.people.items()}
        self.schedules = {name: each for source in sources for name, each in source.schedules.items()}
        self.triggers = {name: each for source in sources for name, each in source.triggers.items()}
