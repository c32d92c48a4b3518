"""Roles, agents, people and secrets."""

from pathlib import Path

from reach_workers.catalog.definitions import AgentPolicy, AutoApproval, Person, SecretSource
from reach_workers.catalog.memory import COLLECTION
from reach_workers.connectors.agent.config import agent_part, model_readers
from reach_workers.registry.fields import (
    Readers,
    flag,
    mapping,
    matching,
    record,
    several,
    text,
    words,
)
from reach_workers.registry.limits import LIMIT_FIELDS, limits
from reach_workers.registry.nodes import Node
from reach_workers.registry.parts import Part, Project
from reach_workers.registry.shorthand import condition
from reach_workers.secret_stores import secret_source, store_names


def role(node: Node) -> tuple[str, ...]:
    if isinstance(node.value, list):
        return words(node)
    return tuple(record(node, {"scopes": words, "description": text}).get("scopes", ()))


def _auto_approval(node: Node) -> AutoApproval:
    if not isinstance(node.value, dict):
        return AutoApproval(tool=text(node))
    fields = record(node, {"tool": text, "when": mapping(condition)}, required=("tool",))
    if "when" in node.value and not fields.get("when"):
        raise node.value["when"].problem("`when` is empty; remove it to approve every call of this tool")
    return AutoApproval(**fields.values)


_collections = several(matching(COLLECTION, "the name of a collection, such as handbook"))
_AGENT_GRANTS: Readers = {
    "roles": words,
    "scopes": words,
    "acts_for": words,
    "auto_approve": several(_auto_approval),
    "dangerous_tools": words,
    "sends_events": words,
    "follows_events": words,
    "reads_memory": _collections,
    "shares_memory": _collections,
}


def agent(name: str, node: Node, project: Project) -> tuple[AgentPolicy, Part | None]:
    written = node.value if isinstance(node.value, dict) else {}
    if (scope := written.get("scope")) and ("model" not in written or isinstance(scope.value, list)):
        raise scope.problem("did you mean `scopes`? `scope` is the one that calls an agent with a `model`")
    fields = record(node, {**_AGENT_GRANTS, **LIMIT_FIELDS, "description": text, **model_readers(project)})
    return AgentPolicy(limits=limits(fields), **fields.pick(*_AGENT_GRANTS)), agent_part(
        name, fields, project
    )


def person(node: Node) -> Person:
    return Person(**record(node, {"roles": words, "scopes": words, "admin": flag}).values)


def secret(node: Node, project: Project) -> SecretSource:
    if node.text and node.value is not None:
        raise node.problem(
            "a secret's value may not stand here; write {env: NAME}, {file: PATH} or {vault: ...}"
        )
    fields = record(node, dict.fromkeys(store_names(), text))
    if len(fields.values) != 1:
        *others, last = (f"`{name}`" for name in store_names())
        raise node.problem(f"a secret needs exactly one of {', '.join(others)} and {last}")
    [(store, reference)] = fields.values.items()
    try:
        return secret_source(store, reference, Path(project.code.folder).parent)
    except ValueError as error:
        raise fields.problem(store, str(error)) from None
