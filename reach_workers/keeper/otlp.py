"""Sends spans with OpenTelemetry's own exporter. This is the only module that needs the `otel` extra."""

import logging
import os
from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from reach_workers.errors import Unavailable
from reach_workers.keeper.tracing import SpanData

_SCOPE = InstrumentationScope("reach_workers")
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_FINE, _FAILED = Status(StatusCode.UNSET), Status(StatusCode.ERROR)


class OtlpSender:
    def __init__(self, endpoint: str, env: Mapping[str, str]) -> None:
        # The SDK reads only the real environment, and a setting may come from `.env`.
        os.environ.update({name: value for name, value in env.items() if name.startswith("OTEL_")})
        # It would log every retry, and quote a malformed header with the credential in it.
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
        self._exporter = OTLPSpanExporter(endpoint)
        self._resource = Resource.create()
        if str(self._resource.attributes["service.name"]).startswith("unknown_service"):
            self._resource = Resource.create({"service.name": "reach-workers"})

    def send(self, spans: list[SpanData]) -> None:
        """Blocks for as long as the exporter retries. Raises `Unavailable`."""
        if self._exporter.export(list(map(self._readable, spans))) is not SpanExportResult.SUCCESS:
            raise Unavailable("The collector is away or refuses them; check its endpoint and headers.")

    def _readable(self, span: SpanData) -> ReadableSpan:
        """Not through a tracer, which would choose the ids itself."""
        trace = int(span.trace_id, 16)
        attributes = span.attributes | {"error.type": span.error}
        return ReadableSpan(
            span.name,
            SpanContext(trace, int(span.id, 16), False, _SAMPLED),
            SpanContext(trace, int(span.parent, 16), False, _SAMPLED) if span.parent else None,
            self._resource,
            {name: value for name, value in attributes.items() if value is not None},
            kind=SpanKind.SERVER if span.is_call else SpanKind.INTERNAL,
            status=_FAILED if span.error else _FINE,
            start_time=span.start * 1_000_000,
            end_time=span.end * 1_000_000,
            instrumentation_scope=_SCOPE,
        )
