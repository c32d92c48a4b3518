"""The rules that look at one tool alone."""

from collections.abc import Iterator
from typing import Any

from reach_workers.catalog import schemas
from reach_workers.cli.lint.findings import Entry, Finding
from reach_workers.search.lexical import spaced, terms

MOST_PARAMETERS = 10

_OVER_HTTP = ("http", "openapi")
_EXPLAINING = ("description", "enum", "const", "pattern", "format", "examples", "example", "properties")
_READING = {"get", "list", "search", "find", "query", "lookup", "fetch", "read"}
_CHANGING = {"create", "update", "delete", "remove", "send", "cancel", "reset", "restart", "approve"}


def check(entry: Entry) -> Iterator[Finding]:
    if not entry.tool.hidden:  # no model sees a hidden tool's parameters or results
        yield from _parameters(entry)
        yield from _output_format(entry)
        yield from _mcp_header(entry)
    yield from _retry_policy(entry)
    yield from _level(entry)


def _parameters(entry: Entry) -> Iterator[Finding]:
    tool = entry.tool
    parameters = schemas.properties(tool.input_schema)
    if len(parameters) > MOST_PARAMETERS:
        problem = f"has {len(parameters)} parameters, which is many for a model to fill in"
        fix = f"Split it, or keep at most {MOST_PARAMETERS} in `input_schema`"
        yield entry.finding("too-many-parameters", "input_schema", problem, fix)
    bare = [name for name, schema in parameters.items() if not _explained(schema, tool.input_schema)]
    mentioned = set(terms(f"{tool.description} {tool.when_to_use}")) if bare else set()
    if unknown := [name for name in bare if not _is_mentioned(name, mentioned)]:
        names = ", ".join(map(repr, unknown[:5])) + (" and more" if len(unknown) > 5 else "")
        where = "a line under `Args:` in the docstring" if entry.kind == "python" else "a `description`"
        yield entry.finding(
            "undescribed-parameter", "input_schema", f"does not describe {names}", f"Give each {where}"
        )


def _explained(schema: Any, root: schemas.Schema, depth: int = 3) -> bool:
    if not isinstance(schema, dict) or not depth:
        return False
    if any(map(schema.get, _EXPLAINING)):
        return True
    inner = [schemas.target(root, schema), schema.get("items")]
    inner += (each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ()))
    return any(_explained(each, root, depth - 1) for each in inner)


def _is_mentioned(name: str, mentioned: set[str]) -> bool:
    """As `customer_id` is by "Look up one customer by id"."""
    words = terms(spaced(name))
    return bool(words) and mentioned.issuperset(words)


def _output_format(entry: Entry) -> Iterator[Finding]:
    """Code and SQL choose their own fields; it is an API's answer that nobody has looked through."""
    if (
        entry.kind in _OVER_HTTP
        and entry.tool.level == "L1"
        and not entry.binding.operation.shaping.output_format
    ):
        problem = "has no `output_format`, so every field of the answer reaches the model"
        yield entry.finding(
            "no-output-format", "name", problem, "List the fields that it needs in `output_format`"
        )


def _mcp_header(entry: Entry) -> Iterator[Finding]:
    if not schemas.may_mirror_headers(entry.tool.input_schema):
        return
    from mcp.shared.inbound import find_invalid_x_mcp_header

    if reason := find_invalid_x_mcp_header(entry.tool.input_schema):
        fix = "Give `x-mcp-header` a word of its own, on a string, integer or boolean that cannot be null"
        problem = f"would be left out by MCP clients: {reason}"
        yield entry.finding("invalid-mcp-header", "input_schema", problem, fix)


def _retry_policy(entry: Entry) -> Iterator[Finding]:
    if entry.written and entry.states("retry_policy"):
        stated = entry.written.nodes["retry_policy"].value.keys()
        if found := _why_no_retry(entry, any(key.endswith("able_codes") for key in stated)):
            reason, fix = found
            yield entry.finding(
                "useless-retry", "retry_policy", f"has a retry policy that can never apply: {reason}", fix
            )


def _why_no_retry(entry: Entry, names_codes: bool) -> tuple[str, str] | None:
    policy = entry.tool.retry_policy
    codes = policy.retryable_codes if names_codes else ()
    wish = "`retryable_codes`" if codes else "`retry_on_timeout`" if policy.retry_on_timeout else None
    if not wish:
        return None  # any tool is retried when its call provably did not run
    if not policy.max_retries:
        return "`max_retries` is 0", f"Raise it, or remove {wish}"
    if codes and entry.kind not in _OVER_HTTP:
        return "only HTTP and OpenAPI tools are retried by status code", f"Remove {wish}"
    if not entry.tool.idempotent:
        fix = f"Set `idempotent: true` if running twice is safe, or remove {wish}"
        return "a call that may have changed something is not sent again", fix
    if fine := [code for code in codes if code < 300]:
        return f"HTTP {fine[0]} is a success", "List only the codes of failures"
    return None


def _level(entry: Entry) -> Iterator[Finding]:
    if entry.states("level"):
        return
    fix = "Set `level`: L1 if it only reads, L2 if it changes something, L3 if that is dangerous"
    if entry.kind in ("python", "mcp"):
        yield entry.finding("unstated-level", "name", "states no level, so it is L2 and needs approval", fix)
    elif entry.kind in _OVER_HTTP:
        # An HTTP method states a level well enough, unless the tool's name contradicts it.
        verb = spaced(entry.tool.name.rpartition(".")[2]).lower().partition(" ")[0]
        if entry.tool.level == "L1" and verb in _CHANGING:
            problem = "sounds like a change, but by its method it is L1 and runs without approval"
            yield entry.finding("unstated-level", "name", problem, fix)
        elif entry.tool.level == "L2" and verb in _READING:
            problem = "sounds like a read, but by its method it is L2 and needs approval"
            yield entry.finding("unstated-level", "name", problem, fix)
