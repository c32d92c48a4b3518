"""Exports the spans of stored events, on a thread that the audit never waits for."""

import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from queue import SimpleQueue

from reach_workers.errors import ConfigError, Unavailable, install_command
from reach_workers.events import Event
from reach_workers.keeper.decoding import decode
from reach_workers.keeper.spans import Span, Spans
from reach_workers.logs import log, warn
from reach_workers.settings import Settings
from reach_workers.traces import Sampler, otlp_endpoint

BACKLOG_BYTES = 32 << 20
_SPANS_PER_REQUEST = 512
_CLOSING_SECONDS = 3


class Tracing:
    def __init__(self, spans: Spans, send: Callable[[list[Span]], None]) -> None:
        self._spans, self._send = spans, send
        self._waiting: SimpleQueue[bytes | None] = SimpleQueue()
        self._offered = self._taken = 0  # bytes; each is written by one thread only
        self._open, self._losing = True, False
        self._thread = threading.Thread(target=self._export, name="tracing", daemon=True)
        self._thread.start()

    @classmethod
    def start(cls, settings: Settings) -> "Tracing | None":
        """A platform may set OTEL_* for all its processes, so an unfit setting must not stop the audit."""
        if not (endpoint := otlp_endpoint(settings.env)):
            return None
        try:
            return cls(Spans(Sampler(settings.env)), _sender(endpoint, settings))
        except ConfigError as error:
            warn("tracing_off", f"No spans are exported. {error}")
            return None

    def add(self, payloads: Iterable[bytes]) -> None:
        """Takes stream entries, and returns at once."""
        for payload in payloads:
            if self._offered - self._taken > BACKLOG_BYTES:
                self._lose("They come faster than the collector takes them.")
                return
            self._offered += len(payload)
            self._waiting.put(payload)

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _export(self) -> None:
        while self._open:
            try:
                spans = self._backlog()
                while batch := list(islice(spans, _SPANS_PER_REQUEST)):
                    self._deliver(batch)
            except Exception as error:  # whatever is wrong with one event, later ones must be exported
                self._lose(f"An event could not be turned into spans ({type(error).__name__}).")

    def _backlog(self) -> Iterator[Span]:
        """Waits for an entry, and ends when no other is waiting."""
        while (payload := self._waiting.get()) is not None:
            self._taken += len(payload)
            for event in decode(payload):
                yield from self._spans.of(event) if isinstance(event, Event) else ()
            if self._waiting.empty():
                return
        self._open = False

    def _deliver(self, batch: list[Span]) -> None:
        try:
            self._send(batch)
        except Unavailable as error:
            return self._lose(str(error))
        if self._losing and self._waiting.empty():
            self._losing = False
            log("tracing_resumed", "Spans reach the collector again.")
        return None

    def _lose(self, why: str) -> None:
        if not self._losing:
            warn("spans_dropped", f"Spans are being dropped; the audit is not affected. {why}")
        self._losing = True


def _sender(endpoint: str, settings: Settings) -> Callable[[list[Span]], None]:
    env = settings.env
    protocol = env.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or env.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    if protocol.strip() not in ("", "http/protobuf"):
        raise ConfigError("Set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf, with the collector's HTTP port.")
    if not endpoint.lower().startswith(("http://", "https://")):
        raise ConfigError("The OTLP endpoint must be an http:// or https:// URL.")
    try:
        from reach_workers.keeper.otlp import Collector

        return Collector(endpoint, env).send
    except ImportError:
        raise ConfigError(f"Tracing needs its libraries: {install_command('otel')}") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"The exporter refuses its OTEL_* settings ({type(error).__name__}).") from None
