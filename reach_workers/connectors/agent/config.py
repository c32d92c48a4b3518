"""An agent with a `model` is also a tool, `agent.<name>`."""

import re

import msgspec

from reach_workers.calls import MAX_NAME_CHARS
from reach_workers.catalog.definitions import (
    AGENT_PREFIX,
    MAX_MESSAGE_CHARS,
    AgentConfig,
    Binding,
    Operation,
    SandboxSpec,
)
from reach_workers.registry import servers
from reach_workers.registry.fields import Fields, Readers, flag, integer, number, secret_alias, several, text
from reach_workers.registry.limits import DAY
from reach_workers.registry.nodes import Node
from reach_workers.registry.parts import Part, Project
from reach_workers.registry.tools import NAME, NAME_RULE, define_tool, make_binding, tool_readers

# The loop ends a run at `max_seconds` and says so. The worker's timeout is only for a loop that hangs.
_GRACE_SECONDS = 10
_RUNS_AT_ONCE = 100
_BRIEF: Readers = {
    "model": text,
    "instructions": text,
    "stages": several(text, commas=False),
    "base_url": servers.url,
    "credential_env": secret_alias,
    "json_mode": flag,
    "context_tokens": integer(1),
    "max_output_tokens": integer(1),
    "input_price": number(0),
    "output_price": number(0),
    "max_steps": integer(1),
    "max_tokens": integer(1),
    "max_cost": number(0),
    "max_seconds": number(0.001, DAY),
    "max_parallel": integer(1),
    "recall": flag,
    "recall_threshold": number(0, 1),
    "recall_filter": text,
}
_AS_A_TOOL = ("when_to_use", "keywords", "examples", "group", "scope", "allowed_roles")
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


def model_readers(project: Project) -> Readers:
    """The keys of an agent that mean something only beside `model`."""
    of_tools = tool_readers(project)
    return {**_BRIEF, **{key: of_tools[key] for key in _AS_A_TOOL}}


def agent_part(name: str, fields: Fields, project: Project) -> Part | None:
    if "model" not in fields:
        for key in fields.pick(*_BRIEF, *_AS_A_TOOL):
            raise fields.problem(key, f"`{key}` is for an agent with a `model`, such as openai:NAME")
        return None
    if not re.fullmatch(NAME, AGENT_PREFIX + name):
        raise fields.node.problem(f"an agent with a model is a tool, so its name must be {NAME_RULE}")
    part = Part()
    part.bindings.append(_binding(name, fields, project))
    part.places[AGENT_PREFIX + name] = fields.node.place
    return part


def _binding(name: str, fields: Fields, project: Project) -> Binding:
    try:
        brief = AgentConfig(**fields.pick(*_BRIEF))
    except ValueError as error:
        raise fields.problem("model", str(error)) from None
    written = brief.url(project.env)
    url = servers.url(Node(written, fields.node.file, fields.node.line, written))
    at_once = {"concurrency": max(_RUNS_AT_ONCE, fields.get("concurrency", 0))}
    tool, shaping = define_tool(
        Fields(fields.node, fields.pick(*_AS_A_TOOL) | at_once, fields.nodes),
        name=AGENT_PREFIX + name,
        agent=name,
        description=fields.get("description", f"Hand a request to the agent {name}."),
        input_schema=_INPUT,
        level="L1",  # it may start at once: each call that it makes is judged on its own
        idempotent=False,
        timeout_seconds=brief.max_seconds + _GRACE_SECONDS,
        max_chars=16_000,
    )
    sandbox = SandboxSpec(
        name=tool.name,
        kind="agent",
        config={"brief": msgspec.to_builtins(brief), "url": url},
        secrets=(brief.key_variable,) if brief.key_variable else (),
        network=(servers.address(url),),
    )
    return make_binding(Operation(tool=tool, shaping=shaping), sandbox, project)
