"""A catalog source in the form in which it is published, with its limits as the scripts read them."""

from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct

from reach_workers.catalog.definitions import Breaker, Limits, Rate, Source, Tool


class Published(Struct, frozen=True):
    version: str
    body: str = ""
    limits: str = ""
    fallback: bool = False  # it counts only while no live worker has loaded the source


# A source that the worker's registry names, but that it has not loaded.
NOT_LOADED = Published("")


def publishable(source: Source) -> Published:
    gates = {f"tool:{tool.name}": _tool_gate(tool) for tool in source.tools}
    for name, upstream in source.upstreams.items():
        gates[f"upstream:{name}"] = gate_limits(upstream.limits) | _breaker(upstream.circuit_breaker)
    for name, agent in source.agents.items():
        # The digest of the whole entry lets a catalog change name the agents that it touched.
        gates[f"agent:{name}"] = gate_limits(agent.limits) | {"rules": _version(msgspec.json.encode(agent))}
    body = msgspec.json.encode(source)
    limits = msgspec.json.encode({name: msgspec.json.encode(gate).decode() for name, gate in gates.items()})
    return Published(_version(body), body.decode(), limits.decode(), fallback=bool(source.refusal))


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
