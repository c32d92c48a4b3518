"""Calls, outcomes and limits in the form that the Lua operations take, and envelopes as they give them."""

import re
from hashlib import sha256
from typing import Any, Literal

import msgspec
from msgspec import Struct

from reach_workers.admission.policy import approver_of
from reach_workers.admission.targets import Provenance
from reach_workers.calls import Approval, Call, CallError, Charge, Executed, Outcome, Result
from reach_workers.catalog.definitions import AGENT_PREFIX, Breaker, Limits, Rate, Source, Tool
from reach_workers.catalog.teams import team_label
from reach_workers.errors import NamesTaken
from reach_workers.events import PREVIEW_CHARS
from reach_workers.ledger.budgets import budget_specs

_json = msgspec.json.Encoder().encode
_canonical = msgspec.json.Encoder(order="sorted").encode
_read_whole_numbers = msgspec.json.Decoder(
    float_hook=lambda text: int(text[:-2]) if text.endswith(".0") else float(text)
).decode
_read_result = msgspec.json.Decoder(Result).decode
_CALL_ID = re.compile(rb'\{"call_id":"([^"]*)"')
_POINT_ZERO = re.compile(rb"\.0(?!\d)")
_BULK_BYTES = 1 << 17
_SUCCESS = '"status":"success","error":null'


class Owner(Struct, frozen=True, omit_defaults=True):
    """Whose calls someone may see. A field left out allows anyone's; an empty user, only calls for nobody."""

    agent: str | None = None
    user: str | None = None


class Submission(Struct, omit_defaults=True):
    """A new call; `lua/calls.lua` explains the fields that its record keeps. Times are in milliseconds."""

    id: str
    tool: str
    agent: str
    request: str
    head: str
    max_wait: int
    digest: str
    user: str | None = None
    req: str | None = None
    print: str | None = None
    refusal: str | None = None  # a verdict, with which it ends at once
    ask: bool = False  # it needs a person's approval
    waiter: str | None = None  # who is told of its result
    message: str | None = None  # the key of the message from `send_task` that it comes from
    lifetime: int | None = None  # it must not start later, approved or not
    parent: str | None = None
    parent_fence: int | None = None
    write: bool = False
    key: str | None = None  # `Call.run_key`
    charges: tuple[Charge, ...] = ()
    approval: Approval | None = None  # who decides, should the ledger find a reason to ask
    provenance: Provenance | None = None
    private: bool = False  # its agent cannot look it up

    def add_provenance(self, call: Call, tool: Tool, provenance: Provenance | None) -> None:
        self.provenance = provenance
        if provenance and provenance.may_hold:
            self.allow_asking(call, approver_of(tool))

    def allow_asking(self, call: Call, approver: Approval) -> None:
        """For a call that the ledger may find a reason to hold. One that a tool waits for is refused then."""
        if not (call.via or call.under_tool):
            self.approval = call.approval or approver


class ConnectRequest(Struct):
    """A call's need for its user to connect an account; see `lua/connections.lua`."""

    key: str  # names the user and the upstream
    upstream: str
    agents: list[str]  # the user must allow them all
    path: str  # of the page on which to connect
    problem: str  # for the error of a call that does not wait
    waits: bool = True
    refused: bool = False  # the upstream has refused the token that the user gave
    scopes: str = ""  # those that the token lacked


class AttemptReport(Struct, omit_defaults=True):
    """How an attempt ended; see `lua/step.lua`. Without `executed`, it never began."""

    id: str
    fence: int
    kind: Literal["done", "retry", "not_begun", "ask", "connect", "suspend"] = "done"
    verdict: str | None = None
    executed: Executed | None = None
    data: str | bytes | None = None  # as bytes, it is too large to go through a script
    size: int = 0
    staged: str | None = None  # the key that holds it instead
    summary: str | None = None
    oversize: bool = False
    preview: str | None = None
    log: str | None = None  # what the attempt printed, as a JSON string
    trusted: bool = False  # all of the data is
    vouched: list[str] | None = None  # digests of its trusted values
    upstream_ok: bool | None = None
    hold: int | None = None  # the upstream's Retry-After
    backoff: int | None = None
    shown: str | None = None  # the request for the audit, where it differs from the ledger's
    request: str | None = None  # this and the next two replace the record's, for "ask"
    print: str | None = None
    digest: str | None = None
    reasons: tuple[str, ...] | None = None  # with "ask": see `Call.reasons`
    teams: str | None = None  # with a refusal or "ask": the version of other teams' sources that decided
    connect: ConnectRequest | None = None
    charges: tuple[Charge, ...] = ()  # with "not_begun": it was accepted without some of these


def submission(call: Call, refusal: CallError | None, write: bool = False) -> Submission:
    ids = {
        "call_id": call.call_id,
        "req_id": call.req_id,
        "trace_id": call.trace_id,
        "tool_name": call.tool_name,
    }
    entry = Submission(
        call.call_id,
        call.tool_name,
        call.agent_id or "",
        _json(call).decode(),
        _json(ids)[1:-1].decode(),
        round(call.max_wait * 1000),
        call.digest,
        call.user_id,
    )
    if call.under_guard:
        entry.private = True  # its answer or its error may quote what the guard keeps from the agent
    if call.run_key:
        entry.parent, entry.key = call.parent_id, call.run_key
    if refusal:
        entry.refusal = verdict(refusal)
        return entry
    entry.ask = call.approval is not None
    entry.parent, entry.write, entry.charges = call.parent_id, write, call.charges
    if call.req_id:
        entry.req = digest_of([call.agent_id, call.req_id])
    if entry.req or entry.ask or (write and entry.parent):
        entry.print = fingerprint(call)
    return entry


def fingerprint(call: Call) -> str:
    return digest_of([call.agent_id, call.user_id, call.tool_name, call.arguments])


def task_key(agent: str | None, user: str | None, trace_id: str | None) -> str:
    """Names a task's working memory."""
    return digest_of([agent, user, trace_id])


def verdict(error: CallError) -> str:
    """The members of an envelope that say how a call ended."""
    return f'"status":"error","data":null,"error":{_json(error).decode()}'


def report(call_id: str, fence: int, outcome: Outcome) -> AttemptReport:
    entry = AttemptReport(call_id, fence, executed=outcome.executed, upstream_ok=outcome.upstream_ok)
    if outcome.hold_seconds:
        entry.hold = round(outcome.hold_seconds * 1000)
    if outcome.error:
        entry.verdict = verdict(outcome.error)
        return entry
    data = outcome.data
    entry.verdict, entry.size = _SUCCESS, len(data)
    entry.data = data if len(data) > _BULK_BYTES else on_one_line(data)
    entry.preview = _json(data[: 4 * PREVIEW_CHARS].decode(errors="ignore")[:PREVIEW_CHARS]).decode()
    if outcome.summary is not None:
        entry.summary, entry.oversize = _json(outcome.summary).decode(), outcome.oversize
    return entry


def on_one_line(data: bytes) -> str:
    """Envelopes travel one a line; in JSON a raw line break can only be white space."""
    return data.decode().replace("\n", " ")


def read_result(envelope: bytes) -> Result:
    try:
        return _read_result(envelope)
    except (ValueError, RecursionError) as error:
        found = _CALL_ID.match(envelope)
        return unreadable(found[1].decode() if found else "", error)


def unreadable(call_id: str, cause: Exception) -> Result:
    error = CallError("InternalError", f"The tool ran, but its result cannot be read: {cause}", False)
    return Result(call_id=call_id, status="error", error=error, executed="yes")


def digest_of(value: object) -> str:
    text = _canonical(value)
    if _POINT_ZERO.search(text):  # 70.0 is 70, which is all that JavaScript, for one, can write
        text = _canonical(_read_whole_numbers(text))
    return sha256(text).hexdigest()[:32]


class PublishedSource(Struct, frozen=True):
    """One version of a part of the catalog, with its limits per gate as `lua/limits.lua` reads them."""

    version: str
    body: str = ""
    limits: str = ""
    fallback: bool = False  # it counts only while no live worker has loaded the source


class SourceBody(Source, frozen=True, kw_only=True):
    """A team's source is wrapped. A release that knows no teams would take its admins for the fleet's."""

    of_team: Source | None = None


def read_source(body: bytes) -> Source:
    source = msgspec.json.decode(body, type=SourceBody)
    return source.of_team or source


# A source that the worker's registry names, but that it has not loaded.
NOT_LOADED = PublishedSource("")


def publishable(source: Source) -> PublishedSource:
    gates = {f"tool:{tool.name}": _tool_gate(tool) for tool in source.tools}
    for name, upstream in source.upstreams.items():
        gates[f"upstream:{name}"] = gate_limits(upstream.limits) | _breaker(upstream.circuit_breaker)
    for name, agent in source.agents.items():
        # The digest of the whole entry lets a catalog change name the agents that it touched.
        gates[f"agent:{name}"] = gate_limits(agent.limits) | {"rules": _version(msgspec.json.encode(agent))}
        gates[f"agent:{name}"] |= budget_specs(name, agent.budgets)
    body = msgspec.json.encode(SourceBody(of_team=source) if source.team else source)
    limits = msgspec.json.encode({name: msgspec.json.encode(gate).decode() for name, gate in gates.items()})
    return PublishedSource(_version(body), body.decode(), limits.decode(), fallback=bool(source.refusal))


def taken_names(taken: list[tuple[bytes, bytes, int]]) -> NamesTaken:
    """Words the reply of `catalog.claim`."""
    problems = set()
    for gate, team, in_use in taken:
        kind, _, name = gate.decode().replace(f"tool:{AGENT_PREFIX}", "agent:").partition(":")
        cure = "" if in_use else f", or have an operator run `reach teams release --{kind} {name}`"
        problems.add(
            f"The {kind} {name!r} belongs to {team_label(team.decode())}. Choose another name{cure}."
        )
    return NamesTaken(sorted(problems))


def gate_limits(limits: Limits) -> dict[str, Any]:
    gate: dict[str, Any] = {} if limits.concurrency is None else {"concurrency": limits.concurrency}
    for key, rates in (("rates", limits.rate_limit), ("user_rates", limits.user_rate_limit)):
        if rates:
            gate[key] = [[rate.count, _ms(rate.seconds)] for rate in rates]
    return gate


def read_limits(gate: dict[str, Any]) -> Limits:
    def rates(key: str) -> tuple[Rate, ...]:
        return tuple(Rate(count=count, seconds=period / 1000) for count, period in gate.get(key, ()))

    concurrency = gate.get("concurrency")
    return Limits(concurrency=concurrency, rate_limit=rates("rates"), user_rate_limit=rates("user_rates"))


def _tool_gate(tool: Tool) -> dict[str, Any]:
    gate = gate_limits(tool.limits) | {
        "digest": tool.digest,
        "idempotent": tool.idempotent,
        "max_retries": tool.retry_policy.max_retries,
        "max_waiting": tool.max_waiting,
        "timeout": _ms(tool.timeout_seconds),
        "approval_timeout": _ms(tool.approval_timeout_seconds),
    }
    if tool.revision:
        gate["revision"] = tool.revision
    if tool.hidden:
        gate["hidden"] = True
    if tool.upstream:
        gate["upstream"] = tool.upstream
    if tool.circuit_breaker or not tool.upstream:
        gate |= _breaker(tool.circuit_breaker or Breaker())
    return gate


def _breaker(breaker: Breaker) -> dict[str, Any]:
    return {"breaker": [breaker.failures, _ms(breaker.reset_seconds)]}


def _ms(seconds: float) -> int:
    return max(1, round(seconds * 1000))


def _version(body: bytes) -> str:
    return sha256(body).hexdigest()[:16]
