"""The entries of a registry, as pydantic models. Each connector adds its own fields in its `config`.

A field is declared once, here. It reaches the struct in `catalog.definitions` that has a field of the same
name (see `Entry.build`), and the JSON Schema that editors use.
"""

import posixpath
import re
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from reach_workers.admission.known_targets import checked_pattern
from reach_workers.calls import LONGEST_WAIT, MAX_NAME_CHARS
from reach_workers.catalog.connections import AccountProvider
from reach_workers.catalog.cron import read_cron
from reach_workers.catalog.definitions import (
    AGENT_PREFIX,
    BUILT_IN_PREFIX,
    AutoApproval,
    Breaker,
    Level,
    Limits,
    Rate,
    RetryPolicy,
    Schedule,
    Trigger,
    parse_rate,
)
from reach_workers.catalog.memory import COLLECTION
from reach_workers.connectors.http.spec import Auth, Server
from reach_workers.inbox import MAX_TRIGGER_PROMPT_CHARS
from reach_workers.registry import servers
from reach_workers.registry.budgets import Budgets
from reach_workers.registry.documents import advice, near_miss, plain
from reach_workers.registry.fields import (
    FLAGS,
    AnyValue,
    Count,
    Entry,
    Expression,
    FieldPaths,
    Flag,
    Integer,
    Key,
    Number,
    Text,
    Texts,
    Words,
    any_case,
    as_list,
    checked_expression,
    comma_list,
    field,
    flag,
    invalid,
    matching,
    text,
    whole_number,
    written_as,
)
from reach_workers.registry.input_schema import Condition, InputSchema
from reach_workers.registry.servers import AuthSetting, ClientCertificateSetting, HeaderValues, Url
from reach_workers.results import expressions

if TYPE_CHECKING:
    from reach_workers.registry.tools import Project

DAY = 86_400
NAME = r"\w[\w.-]{0,199}"
NAME_RULE = "at most 200 letters, digits, '_', '.' and '-'"

_FUNCTION = re.compile(r"([^\s:{}]+\.py):(\S+)")
_EVENT_PLACEHOLDER = re.compile(r"\{\{?\s*(event|data)\.")


class EntryContext(NamedTuple):
    """pydantic's context: what a validator may know beyond its own value."""

    project: "Project"
    file: str


# Limits, retries and circuit breakers


def _rate(value: Any) -> Rate:
    return parse_rate(value if isinstance(value, str) else "")


# Never split at commas: `1,000/h` is not two rates.
Rates = Annotated[
    tuple[Annotated[Rate, PlainValidator(_rate, json_schema_input_type=str)], ...], BeforeValidator(as_list)
]
StatusCode = Annotated[int, Field(ge=100, le=599), BeforeValidator(whole_number)]
StatusCodes = Annotated[tuple[StatusCode, ...], BeforeValidator(comma_list)]


class LimitFields(Entry):
    concurrency: Count | None = field(None, "Calls running at once across the fleet. A tool's default is 10.")
    rate_limit: Rates = field((), "Such as 10/s, 60/m, 1000/h, 5000/d or 5/10s, or a list of rates.")
    user_rate_limit: Rates = field((), "Like rate_limit, for each user.")

    def limits(self, **defaults: Any) -> Limits:
        return self.build(Limits, **defaults)


class GuardFields(Entry):
    before: Words = field((), "Guards: hidden tools that may refuse each call, or ask for its approval.")
    after: Words = field((), "Guards: hidden tools that may withhold each result, or replace text in it.")


class RetryEntry(Entry):
    max_retries: Integer = field(2, "Attempts after the first.", ge=0, le=100)
    retryable_codes: StatusCodes = field((429, 502, 503, 504), "The HTTP statuses that count as transient.")
    retry_on_timeout: Flag = field(False, "Whether a timeout counts as transient.")
    backoff_seconds: Number = field(0.2, "The first pause. It doubles with each retry.", ge=0, le=DAY)


class BreakerEntry(Entry):
    failures: Integer = field(5, "Failures in a row that open it. 0 turns it off.", ge=0)
    reset_seconds: Number = field(30, "The time until it lets one call through.", ge=0.001, le=DAY)


def _on_or_off(value: Any) -> Any:
    return value if not isinstance(value, str) else {} if flag(value) else {"failures": 0}


Retries = Annotated[RetryPolicy, written_as(RetryEntry)]
CircuitBreaker = Annotated[
    Breaker, written_as(BreakerEntry), BeforeValidator(_on_or_off, json_schema_input_type=BreakerEntry | bool)
]


# Tools


def unreserved(name: str) -> str:
    """Every agent may call a built-in tool, whatever its scopes, so no other may pass for one."""
    if name.startswith(BUILT_IN_PREFIX):
        raise ValueError(f"names that start with {BUILT_IN_PREFIX!r} are kept for the built-in tools")
    return name


def _known_upstream(name: str, info: ValidationInfo[EntryContext]) -> str:
    if name not in (known := info.context.project.upstream_names):
        raise ValueError(f"unknown upstream {name!r}; {advice(name, known)}")
    return name


def function_reference(value: Any, info: ValidationInfo[EntryContext]) -> tuple[str, str]:
    """The file, from the top of the registry or from the entry's own folder, and the function."""
    if not (match := _FUNCTION.fullmatch(text(value))):
        raise ValueError("must be of the form file.py:function")
    file, files = posixpath.normpath(match[1]), info.context.project.code.files
    for candidate in (file, posixpath.normpath(posixpath.join(posixpath.dirname(info.context.file), file))):
        if candidate in files:
            return candidate, match[2]
    raise ValueError(f"the registry has no file {file!r}; {advice(file, files)}")


def _summary(value: Any, info: ValidationInfo[EntryContext]) -> dict[str, str]:
    """The field of `Shaping` that it stands for."""
    if isinstance(value, dict) and value.keys() == {"function"}:  # as `@tool(summary=a_function)` arrives
        return {"summary_function": ":".join(function_reference(value["function"], info))}
    if not _FUNCTION.fullmatch(text(value)):
        return {"summary_template": _checked_template(text(value))}
    file, function = function_reference(value, info)
    if not re.search(rf"\b{re.escape(function)}\b", info.context.project.code.files[file]):
        raise ValueError(f"{file} has no function {function!r}")
    return {"summary_function": f"{file}:{function}"}


@lru_cache(maxsize=256)
def _checked_template(source: str) -> str:
    from jinja2 import TemplateError  # few registries have templates

    try:
        expressions.check_template(source)
    except (TemplateError, ValueError) as error:
        raise ValueError(f"the summary template is not valid: {error}") from None
    except (SyntaxError, RecursionError):
        raise ValueError("the summary template is not valid: it is nested too deeply") from None
    return source


def _success_when(value: Any) -> Any:
    for path in value if isinstance(value, dict) else [text(value)]:
        checked_expression(path)
    return plain(value) if isinstance(value, dict) else text(value)


def _some_fields(paths: tuple[str, ...]) -> tuple[str, ...]:
    # An empty list could mean no field or every field, and one of those readings is a leak.
    if not paths:
        raise ValueError("must be at least one field; leave the key out to return them all")
    return paths


ToolName = Annotated[str, matching(NAME, NAME_RULE), AfterValidator(unreserved)]
UpstreamName = Annotated[Text, AfterValidator(_known_upstream)]
Lines = Annotated[Texts, AfterValidator("\n".join)]
Keywords = Annotated[tuple[Text, ...], BeforeValidator(comma_list)]
ScopeName = Annotated[str, matching(r"\S+", "one scope, such as order.read")]
Identity = Annotated[Literal["user_id", "agent_id"], any_case()]
Summary = Annotated[dict[str, str], PlainValidator(_summary, json_schema_input_type=str)]
SuccessWhen = Annotated[Any, PlainValidator(_success_when, json_schema_input_type=dict[str, Any] | str)]
OutputFormat = Annotated[FieldPaths, AfterValidator(_some_fields)]
TargetSource = Annotated[Literal["request", "trusted"], any_case()]
TargetPatterns = Annotated[Words, AfterValidator(lambda patterns: tuple(map(checked_pattern, patterns)))]


def _flag_or_fields(value: Any, read_fields: Callable[[Any], tuple[str, ...]]) -> bool | tuple[str, ...]:
    is_flag = isinstance(value, str) and value.strip().lower() in FLAGS
    return flag(value) if is_flag else read_fields(value)


Trusted = Annotated[FieldPaths, WrapValidator(_flag_or_fields, json_schema_input_type=bool | list[str] | str)]


class ListingFields(Entry):
    """How a tool is found, and by whom. An agent with a model has these too."""

    when_to_use: Lines = field((), "When a model should choose it.")
    keywords: Keywords = field((), "Words that tool search matches.")
    examples: Texts = field((), "Requests that it answers, for tool search.")
    group: Text | None = field(None, "Its category, for tool search.")
    scope: ScopeName | None = field(None, "What its caller must hold. The default is its name.")
    allowed_roles: Words = field((), "Roles of which its caller must also hold one.")
    share: Words = field((), "Globs of the other teams that may call it. A tool's default is its upstream's.")


class ToolFields(ListingFields, LimitFields, GuardFields):
    """The fields of every tool, which are also those of an upstream's `overrides`."""

    name: ToolName | None = field(None, "What it is called by, such as orders.get.")
    description: Text = field("", "What it does and returns.")
    input_schema: InputSchema | None = field(None, "A JSON Schema, or each argument with its type or schema.")
    level: Annotated[Level, any_case()] | None = field(None, "L1 reads, L2 changes, and L3 is dangerous.")
    approvers: Words = field((), "Roles that approve its calls in place of the user.")
    auto_approve_from: Words = field((), "Globs of the other teams whose auto_approve counts for it.")
    approval_timeout_seconds: Number = field(DAY, "The wait for a decision.", ge=0.001, le=LONGEST_WAIT)
    bind: dict[Key, Identity] = field({}, "Arguments that are filled from the caller, not by the model.")
    calls: Words = field((), "The tools that it may call with ctx.call.")
    hidden: Flag = field(False, "Whether it is reachable only through another tool's calls, or as a guard.")
    sensitive: FieldPaths = field((), "Arguments, or paths such as card.number, to hide in the audit.")
    targets: FieldPaths = field((), "The arguments that say where its effect goes. [] checks only links.")
    targets_from: TargetSource = field("trusted", "`request` lets no trusted result supply a target.")
    fallback_targets: FieldPaths = field((), "For a write that names no target: one of these must be known.")
    known_targets: TargetPatterns = field((), "Targets that always pass, such as general or *@corp.example.")
    follows_links: Words = field((), "For a read: globs of the tools whose results' links it may fetch.")
    trusted: Trusted = field(False, "true if no outsider can write its result, or the fields that none can.")
    timeout_seconds: Number = field(15, "The time for each attempt.", ge=0.001, le=DAY)
    per_worker: Count | None = field(None, "Calls running at once on one worker.")
    max_waiting: Count = field(10_000, "The most waiting calls of one caller.")
    cost: Number = field(0, "What one call costs, for reports.", ge=0)
    idempotent: Flag | None = field(None, "Whether running twice is safe. The default is true for L1.")
    retry_policy: Retries | None = field(None, "Which failures are retried, and how often.")
    circuit_breaker: CircuitBreaker | None = field(None, "When to stop calling it for a while, or false.")
    success_when: SuccessWhen = field(None, "Such as {code: 0}, for APIs that answer 200 with an error.")
    result_path: Expression | None = field(None, "JMESPath to the data inside a wrapper.")
    mask: FieldPaths = field((), "Fields of the result to hide from everyone.")
    summary: Summary = field({}, "What the model is shown: a Jinja2 template, or file.py:function.")
    output_format: OutputFormat = field((), "The only fields that leave the worker, as dotted paths.")
    max_chars: Count = field(4000, "The most characters that a model is shown.")

    @property
    def runs_code(self) -> bool:
        return "summary_function" in self.summary


class ToolEntry(ToolFields):
    """An item of `tools`."""

    name: ToolName = field(..., "What it is called by, such as orders.get.")
    upstream: UpstreamName | None = field(None, "The upstream whose address, secret and limits it shares.")


# Upstreams

SERVER_FIELDS = Server.__struct_fields__


class UpstreamEntry(LimitFields, GuardFields):
    description: Text | None = field(None, "What it is.")
    base_url: Url | None = field(None, "The URL that the paths of its tools start from.")
    auth: AuthSetting | None = field(None, "How to sign in to it.")
    headers: HeaderValues = field({}, "Headers to send with every request.")
    client_certificate: ClientCertificateSetting | None = field(None, "What it is shown, for mutual TLS.")
    circuit_breaker: CircuitBreaker | None = field(None, "Shared by its tools that have none of their own.")
    share: Words = field((), "Globs of the other teams that may call its tools.")
    auto_approve_from: Words = field((), "Globs of the other teams whose auto_approve counts for its tools.")

    def account_provider(self, name: str, auth: Auth) -> AccountProvider:
        """For an `auth` that is per user. Raises `RegistryError`."""
        if not self.base_url:
            raise self.problem("auth", "users' own tokens need a `base_url`, the only place that they go to")
        if auth.type == "user_oauth" and not auth.authorization_url:
            raise self.problem("auth", "user_oauth needs `authorization_url`, `token_url` and `client_id`")
        return servers.account_provider(name, auth, servers.origin(self.base_url))


class ImportingUpstream(UpstreamEntry):
    """An upstream that brings its own tools."""

    include: Words = field((), "Globs of the only tools to import.")
    exclude: Words = field((), "Globs of tools to leave out.")
    overrides: dict[Key, ToolFields] = field({}, "Fields to set on the tools that each glob matches.")


# Roles, agents and people


def _name_means_tool(value: Any) -> Any:
    return {"tool": value} if isinstance(value, str) else value


def _refuse_empty_when(entry: Entry, meaning: str) -> None:
    if "when" in entry.source and not entry.stated("when").get("when"):
        raise invalid(f"`when` is empty; remove it to {meaning}", "when")


class RoleEntry(Entry):
    description: Text | None = field(None, "What it is for.")
    scopes: Words = field((), "Globs of the scopes that it grants.")

    @model_validator(mode="wrap")
    @classmethod
    def _list_means_scopes(cls, written: Any, validate: Callable[[Any], Self]) -> Self:
        return validate({"scopes": written} if isinstance(written, list) else written)


class AutoApprovalEntry(Entry):
    tool: Text = field(..., "A glob of L2 tools.")
    when: dict[Key, Condition] = field({}, "A JSON Schema that each of these arguments must fit.")

    @model_validator(mode="after")
    def _has_conditions(self) -> Self:
        _refuse_empty_when(self, "approve every call of this tool")
        return self


AutoApproved = Annotated[
    AutoApproval,
    written_as(AutoApprovalEntry),
    BeforeValidator(_name_means_tool, json_schema_input_type=AutoApprovalEntry | str),
]
AutoApprovals = Annotated[tuple[AutoApproved, ...], BeforeValidator(comma_list)]
CollectionName = Annotated[str, matching(COLLECTION, "the name of a collection, such as handbook")]
Collections = Annotated[tuple[CollectionName, ...], BeforeValidator(comma_list)]


class AgentEntry(LimitFields, GuardFields):
    description: Text | None = field(None, "What it does.")
    roles: Words = field((), "The roles that it holds.")
    scopes: Words = field((), "Globs of the scopes that it holds, beyond those of its roles.")
    acts_for: Words = field((), "Globs of the users that it may act for.")
    auto_approve: AutoApprovals = field((), "The L2 calls that need no approval.")
    dangerous_tools: Words = field((), "The L3 tools that it may ask for.")
    budgets: Budgets = field((), "Limits on what its calls and its model add up to.")
    sends_events: Words = field((), "Globs of the types of event that it may send.")
    follows_events: Words = field((), "Globs of the types of event that it may follow.")
    reads_memory: Collections = field((), "The shared collections that it may search.")
    shares_memory: Collections = field((), "The shared collections that it may add to.")


class PersonEntry(Entry):
    roles: Words = field((), "The roles that the person holds.")
    scopes: Words = field((), "Globs of the scopes that the person holds, beyond those of the roles.")
    admin: Flag = field(False, "Whether the person runs the fleet, or this team, and approves L3 calls.")


# Schedules and triggers


def _cron(written: str) -> str:
    written = " ".join(written.split())
    try:
        read_cron(written)
    except ValueError as error:
        raise ValueError(f"the cron expression {written!r} is not valid: {error}") from None
    return written


def _time_zone(written: str) -> str:
    # The two that are left out would mean something else on each machine.
    known = {name.lower(): name for name in available_timezones() - {"localtime", "Factory"}}
    if name := known.get(written.lower().replace(" ", "_")):
        return ZoneInfo(name).key
    near = near_miss(written, sorted(known.values()), 0.6) or "Europe/Berlin"
    raise ValueError(f"unknown time zone {written!r}; write a name such as {near!r}")


AnyName = Annotated[str, matching(rf".{{1,{MAX_NAME_CHARS}}}", "a name")]


class StartEntry(Entry):
    """A call that starts when nobody asks for one."""

    description: Text | None = field(None, "What it is for.")
    agent: AnyName = field(..., "The agent that makes the call.")
    user: AnyName | None = field(None, "The user that the agent acts for.")
    tool: AnyName | None = field(None, "The tool to call.")
    arguments: dict[str, AnyValue] = field({}, "The arguments of the tool.")
    prompt: Text | None = field(None, "A message for the agent's model, in place of a tool.")
    max_wait: Number = field(3600, "The seconds that the call may wait to start.", ge=0, le=LONGEST_WAIT)

    @model_validator(mode="after")
    def _calls_or_prompts(self) -> Self:
        if self.states("tool") == self.states("prompt"):
            raise ValueError("give either a `tool` to call or a `prompt` for the agent")
        if self.states("prompt"):
            self.refuse(("arguments", "from_event"), "goes with a `tool`, not with a `prompt`")
        return self

    def _prompting(self) -> dict[str, Any]:
        return {} if self.tool else {"tool": AGENT_PREFIX + self.agent, "arguments": {"message": self.prompt}}


class ScheduleEntry(StartEntry):
    cron: Annotated[Text, AfterValidator(_cron)] = field(..., "When it is due, such as '0 9 * * mon'.")
    timezone: Annotated[Text, AfterValidator(_time_zone)] = field("UTC", "Such as Europe/Berlin.")
    catch_up_seconds: Number = field(3600, "How late a missed call is still made.", ge=60, le=LONGEST_WAIT)

    def schedule(self) -> Schedule:
        return self.build(Schedule, **self._prompting())


class TriggerEntry(StartEntry):
    event: Words = field(..., "Globs of the types of event that start it.")
    when: dict[Key, Condition] = field({}, "A JSON Schema that each of these fields of the event must fit.")
    from_event: dict[Key, Expression] = field({}, "Arguments to take from the event, each with JMESPath.")

    @model_validator(mode="after")
    def _uses_its_event_safely(self) -> Self:
        _refuse_empty_when(self, "match every event of this type")
        if len(self.prompt or "") > MAX_TRIGGER_PROMPT_CHARS:
            raise invalid(f"a trigger's prompt may have {MAX_TRIGGER_PROMPT_CHARS:,} characters", "prompt")
        for key, value in self.stated("arguments", "prompt").items():
            if _EVENT_PLACEHOLDER.search(str(value)):
                how = "a tool gets its fields through `from_event`, and a prompt is followed by all of it"
                raise invalid(f"an event is never pasted into text: {how}", key)
        for name in self.from_event.keys() & self.arguments.keys():
            raise invalid(f"{name!r} is in both `arguments` and `from_event`; keep one", "from_event")
        return self

    def trigger(self) -> Trigger:
        return self.build(Trigger, prompts=not self.tool, **self._prompting())
