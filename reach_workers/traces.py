"""W3C trace context. Ids are derived, so a worker can name a span that a keeper will export later."""

import re
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

# A later version may add fields, which a reader of version 00 passes over.
_TRACEPARENT = re.compile(
    r"(?:00|(?P<later>(?!00|ff)[0-9a-f]{2}))-(?P<trace>(?!0{32})[0-9a-f]{32})-(?P<span>(?!0{16})[0-9a-f]{16})"
    r"-(?P<flags>[0-9a-f]{2})(?(later)(?:-.*)?)"
)
_TRACE_ID = re.compile(r"(?!0{32})[0-9a-f]{32}")
_RANDOM_DIGITS = 14  # the end of a trace id, which is random also in a UUID
_UNNAMED = "000000"  # follows the time in a trace id


def unnamed_trace(random_id: str) -> str:
    """An id for a model's calls that were given none. It groups them in the audit, and means nothing more."""
    return random_id[:12] + _UNNAMED + random_id[18:]


def is_unnamed_trace(trace_id: str | None) -> bool:
    return trace_id is None or trace_id[12:18] == _UNNAMED


class TraceContext(NamedTuple):
    id: str
    caller: str | None  # the span that the caller's `traceparent` named
    sampled: bool

    def traceparent(self, span: str | None) -> str:
        return f"00-{self.id}-{span}-{self.sampled:02d}"


def read_traceparent(value: object) -> TraceContext | None:
    """None for anything malformed: a broken header must not fail a call."""
    found = _TRACEPARENT.fullmatch(value.strip(" \t")) if isinstance(value, str) else None
    return TraceContext(found["trace"], found["span"], bool(int(found["flags"], 16) & 1)) if found else None


def clean_traceparent(value: object) -> str | None:
    trace = read_traceparent(value)
    return trace.traceparent(trace.caller) if trace else None


def trace_id_in(traceparent: object) -> str | None:
    trace = read_traceparent(traceparent)
    return trace.id if trace else None


def span_id(call_id: str, part: int | str = 0) -> str:
    """`part` is 0 for a whole call or run, or the number of an attempt."""
    return sha256(f"{call_id} {part}".encode()).hexdigest()[:16]


def otlp_endpoint(env: Mapping[str, str]) -> str | None:
    """Where spans go; None when tracing is off. There is no default."""
    exporters = _choice(env, "TRACES_EXPORTER") or "otlp"
    if _choice(env, "SDK_DISABLED") == "true" or "otlp" not in exporters:
        return None
    base = env.get("OTEL_EXPORTER_OTLP_ENDPOINT", "").strip().rstrip("/")
    return env.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "").strip() or (base and f"{base}/v1/traces") or None


class Sampler:
    """Decides by the trace id alone, so that workers and keepers agree without talking to each other."""

    def __init__(self, env: Mapping[str, str]) -> None:
        name = _choice(env, "TRACES_SAMPLER")
        self._follows_caller = name not in ("always_on", "always_off", "traceidratio")
        self._share = 0.0 if name.endswith("always_off") else 1.0
        if name.endswith("traceidratio"):
            with suppress(ValueError):
                self._share = float(_choice(env, "TRACES_SAMPLER_ARG"))

    def trace(self, trace_id: str, traceparent: object) -> TraceContext:
        trace = read_traceparent(traceparent) or TraceContext(_as_w3c(trace_id), None, False)
        if trace.caller and self._follows_caller:
            return trace
        draw = int(trace.id[-_RANDOM_DIGITS:], 16)
        return trace._replace(sampled=draw < self._share * 16**_RANDOM_DIGITS)


def _as_w3c(trace_id: str) -> str:
    digits = trace_id.replace("-", "")
    return digits if _TRACE_ID.fullmatch(digits) else sha256(trace_id.encode()).hexdigest()[:32]


def _choice(env: Mapping[str, str], name: str) -> str:
    return env.get(f"OTEL_{name}", "").strip().lower()
