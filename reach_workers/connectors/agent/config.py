"""An agent with a `model` is also a tool, `agent.<name>`."""

import re
from typing import Any, Self

import msgspec
from pydantic import model_validator

from reach_workers.calls import MAX_NAME_CHARS
from reach_workers.catalog.budgets import COST
from reach_workers.catalog.definitions import (
    AGENT_PREFIX,
    MAX_MESSAGE_CHARS,
    AgentConfig,
    Binding,
    Operation,
    SandboxSpec,
    agent_defaults,
)
from reach_workers.connectors.base import Connector
from reach_workers.registry import servers
from reach_workers.registry.fields import (
    AnyValue,
    Count,
    Flag,
    Number,
    SecretAlias,
    Text,
    Texts,
    field,
    invalid,
)
from reach_workers.registry.models import DAY, NAME, NAME_RULE, AgentEntry, ListingFields, ToolFields
from reach_workers.registry.tools import Part, Project, define_tool, make_binding

# The loop ends a run at `max_seconds` and says so. The worker's timeout is only for a loop that hangs.
_GRACE_SECONDS = 10
_RUNS_AT_ONCE = 100
_INPUT = {
    "type": "object",
    "properties": {
        "message": {
            "type": "string",
            "pattern": r"\S",
            "maxLength": MAX_MESSAGE_CHARS,
            "description": "What you want done, with every fact that the agent needs.",
        },
        "conversation_id": {
            "type": "string",
            "minLength": 1,
            "maxLength": MAX_NAME_CHARS,
            "description": "Messages with the same id form one conversation.",
        },
    },
    "required": ["message"],
    "additionalProperties": False,
}


class ModelAgentEntry(AgentEntry, ListingFields):
    model: Text | None = field(
        None, "PROVIDER:NAME, such as openai:NAME. With it, the agent runs on the fleet."
    )
    instructions: Text = field("", "Its system prompt.")
    stages: Texts = field((), "The instructions of each stage that a run goes through.")
    base_url: servers.Url | None = field(None, "Another server that speaks the provider's API.")
    credential_env: SecretAlias | None = field(None, "The secret that holds the server's key.")
    client_certificate: servers.ClientCertificateSetting | None = field(
        None, "For mutual TLS with the server."
    )
    json_mode: Flag = field(False, "For a model that has no tool calling.")
    model_settings: dict[Text, AnyValue] = field({}, "Settings for each request, such as `thinking: high`.")
    context_tokens: Count = field(32_000, "The size of the model's context.")
    max_output_tokens: Count = field(4096, "The most tokens in one answer.")
    input_price: Number = field(0, "The price of a million input tokens.", ge=0)
    output_price: Number = field(0, "The price of a million output tokens.", ge=0)
    cache_read_price: Number | None = field(None, "The price of a million tokens from the cache.", ge=0)
    cache_write_price: Number | None = field(None, "The price of a million tokens put in the cache.", ge=0)
    max_steps: Count = field(10, "The most decisions of the model in each stage.")
    max_tokens: Count = field(200_000, "The most tokens in one run.")
    max_cost: Number | None = field(None, "The most that one run may cost.", ge=0)
    max_seconds: Number = field(300, "The longest run, without waits for a person.", ge=0.001, le=DAY)
    max_parallel: Count = field(3, "The most tool calls at once.")
    recall: Flag = field(True, "Whether it searches its memory before a run.")
    recall_threshold: Number = field(0.3, "The least relevance of what it recalls.", ge=0, le=1)
    recall_filter: Text | None = field(None, "A model that picks from what is recalled.")

    @model_validator(mode="before")
    @classmethod
    def _scope_is_no_slip(cls, written: Any) -> Any:
        scope = written.get("scope") if isinstance(written, dict) else None
        if scope and ("model" not in written or isinstance(scope, list)):
            raise invalid(
                "did you mean `scopes`? `scope` is the one that calls an agent with a `model`", "scope"
            )
        return written

    @model_validator(mode="after")
    def _has_model_if_needed(self) -> Self:
        if self.model is None:
            only_with_model = (*AgentConfig.__struct_fields__, *ListingFields.model_fields)
            self.refuse(only_with_model, "is for an agent with a `model`, such as openai:NAME")
        return self


class AgentConnector(Connector):
    section = "agents"
    knows_levels = True

    @classmethod
    def entry_model(cls, key: str) -> type[ModelAgentEntry]:
        return ModelAgentEntry

    @classmethod
    def load_entry(cls, name: str, entry: ModelAgentEntry, project: Project) -> Part:
        part, place = Part(), entry.source.place
        if entry.model is None:
            return part
        if not re.fullmatch(NAME, AGENT_PREFIX + name):
            raise place.problem(f"an agent with a model is a tool, so its name must be {NAME_RULE}")
        at_once = {"concurrency": max(_RUNS_AT_ONCE, entry.concurrency or 0)}
        as_tool = project.read(ToolFields, None, place).model_copy(
            update=entry.stated(*ListingFields.model_fields) | at_once
        )
        part.add(_binding(name, entry, as_tool, project), as_tool)
        has_prices = entry.stated("input_price", "output_price")
        if not has_prices and any(each.of == COST and not each.tools for each in entry.budgets):
            part.warnings.append(
                f"{entry.place_of('budgets')}: the cost budget of {name} does not count its model. "
                "Give its `input_price` and `output_price`, or 0 if it is free."
            )
        return part


def _binding(name: str, entry: ModelAgentEntry, as_tool: ToolFields, project: Project) -> Binding:
    try:
        config = entry.build(AgentConfig, **agent_defaults(entry.stated("model", "context_tokens")))
    except ValueError as error:
        raise entry.problem("model", str(error)) from None
    try:
        url = servers.checked_url(config.url(project.env))
    except ValueError as error:
        raise entry.source.place.problem(f"the model's address is not usable: {error}") from None
    tool, shaping = define_tool(
        as_tool,
        name=AGENT_PREFIX + name,
        agent=name,
        description=f"Hand a request to the agent {name}."
        if entry.description is None
        else entry.description,
        input_schema=_INPUT,
        level="L1",  # it may start at once: each call that it makes is judged on its own
        idempotent=False,
        timeout_seconds=config.max_seconds + _GRACE_SECONDS,
        max_chars=16_000,
    )
    certificate = config.client_certificate
    sandbox = SandboxSpec(
        name=tool.name,
        kind="agent",
        config={"brief": msgspec.to_builtins(config), "url": url},
        secrets=(*filter(None, [config.key_variable]), *(certificate.secrets if certificate else ())),
        network=(servers.address(url),),
    )
    return make_binding(Operation(tool=tool, shaping=shaping), sandbox, project)
