"""Schedules and triggers: the entries that start a call when nobody asks for one."""

import re
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from reach_workers.calls import LONGEST_WAIT, MAX_NAME_CHARS
from reach_workers.catalog.cron import read_cron
from reach_workers.catalog.definitions import AGENT_PREFIX, Schedule, Trigger
from reach_workers.inbox import MAX_TRIGGER_PROMPT_CHARS
from reach_workers.registry.fields import (
    Fields,
    Readers,
    entries,
    mapping,
    matching,
    number,
    record,
    text,
    words,
)
from reach_workers.registry.nodes import Node, near_miss
from reach_workers.registry.shorthand import condition
from reach_workers.registry.tools import expression

_name = matching(rf".{{1,{MAX_NAME_CHARS}}}", "a name")
_PLACEHOLDER = re.compile(r"\{\{?\s*(event|data)\.")


def _arguments(node: Node) -> dict[str, Any]:
    return {name: each.plain() for name, each in entries(node).items()}


def _cron(node: Node) -> str:
    written = " ".join(text(node).split())
    try:
        read_cron(written)
    except ValueError as error:
        raise node.problem(f"the cron expression {written!r} is not valid: {error}") from None
    return written


def _zone(node: Node) -> str:
    written = text(node)
    # These would mean something else on each machine.
    known = {name.lower(): name for name in available_timezones() - {"localtime", "Factory"}}
    if name := known.get(written.lower().replace(" ", "_")):
        return ZoneInfo(name).key
    near = near_miss(written, sorted(known.values()), 0.6) or "Europe/Berlin"
    raise node.problem(f"unknown time zone {written!r}; write a name such as {near!r}")


_START: Readers = {
    "description": text,
    "agent": _name,
    "user": _name,
    "tool": _name,
    "arguments": _arguments,
    "prompt": text,
    "max_wait": number(0, LONGEST_WAIT),
}
_SCHEDULE: Readers = {"cron": _cron, "timezone": _zone, "catch_up_seconds": number(60, LONGEST_WAIT)}
_TRIGGER: Readers = {"event": words, "when": mapping(condition), "from_event": mapping(expression)}


def schedule(node: Node) -> Schedule:
    fields = record(node, {**_START, **_SCHEDULE}, required=("cron", "agent"))
    return Schedule(**_start(fields), **fields.pick(*_SCHEDULE))


def trigger(node: Node) -> Trigger:
    fields = record(node, {**_START, **_TRIGGER}, required=("event", "agent"))
    if "when" in node.value and not fields.get("when"):
        raise node.value["when"].problem("`when` is empty; remove it to match every event of this type")
    if len(fields.get("prompt", "")) > MAX_TRIGGER_PROMPT_CHARS:
        raise fields.problem("prompt", f"a trigger's prompt may have {MAX_TRIGGER_PROMPT_CHARS:,} characters")
    for key in ("arguments", "prompt"):
        if _PLACEHOLDER.search(str(fields.get(key))):
            advice = "a tool gets its fields through `from_event`, and a prompt is followed by all of it"
            raise fields.problem(key, f"an event is never pasted into text: {advice}")
    for name in fields.get("from_event", {}).keys() & fields.get("arguments", {}).keys():
        raise fields.problem("from_event", f"{name!r} is in both `arguments` and `from_event`; keep one")
    return Trigger(**_start(fields), **fields.pick(*_TRIGGER), prompts="prompt" in fields)


def _start(fields: Fields) -> dict[str, Any]:
    if ("tool" in fields) == ("prompt" in fields):
        raise fields.node.problem("give either a `tool` to call or a `prompt` for the agent")
    if "tool" in fields:
        return fields.pick("agent", "user", "max_wait", "tool", "arguments")
    for key in fields.pick("arguments", "from_event"):
        raise fields.problem(key, f"`{key}` goes with a `tool`, not with a `prompt`")
    asking = {"tool": AGENT_PREFIX + fields["agent"], "arguments": {"message": fields["prompt"]}}
    return fields.pick("agent", "user", "max_wait") | asking
