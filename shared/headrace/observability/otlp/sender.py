"""Records spans with OpenTelemetry's SDK. Its thread sends them, so no request ever waits for the collector."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry import trace as otel
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from headrace.messages import Trace
from headrace.observability.tracing import Attributes, Kind, Span

log = logging.getLogger(__name__)

_KINDS = {"server": otel.SpanKind.SERVER, "consumer": otel.SpanKind.CONSUMER, "internal": otel.SpanKind.INTERNAL}
_W3C = TraceContextTextMapPropagator()
_DELAY_MS = 1000  # a killed process loses what it has not sent, and the SDK would wait five seconds
_MOST_SPANS = 8192  # that wait to be sent; the SDK's 2,048 are fewer than one long list of prompts makes
_CLOSING_SECONDS = 2
_QUIET_SECONDS = 300  # between two warnings


class Sender:
    def __init__(self, endpoint: str, service: str, name: str) -> None:
        sdk_log, sdk = _SdkLog(), logging.getLogger("opentelemetry")
        sdk.propagate, sdk.handlers = False, [sdk_log]
        own = {"service.name": f"headrace-{service}", "service.version": version("headrace")}
        resource = Resource.create(own | {"service.instance.id": name}).merge(OTELResourceDetector().detect())
        # Not the global provider, or FastAPI would add spans of its own, with exceptions' text in them.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._tracer = self._provider.get_tracer("headrace")
        processor = BatchSpanProcessor(
            _Exporter(endpoint, sdk_log),
            max_queue_size=None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else _MOST_SPANS,
            schedule_delay_millis=None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _DELAY_MS,
        )
        self._provider.add_span_processor(processor)
        if sdk_log.source:
            log.warning("%s has ignored a value that it cannot read; check the OTEL_ variables", sdk_log.source)

    def span(self, name: str, parent: Trace | None, kind: Kind, start: float | None) -> Span:
        headers = {"traceparent": parent.parent, "tracestate": parent.state} if parent else {}
        start_time = None if start is None else min(int(start * 1e9), time.time_ns())  # another host's clock
        inner = self._tracer.start_span(name, _W3C.extract(headers, Context()), _KINDS[kind], start_time=start_time)
        return _Recorded(inner) if inner.is_recording() else Span()

    def close(self) -> None:
        """Send the last spans, but give up soon: the SDK would wait half a minute for a silent collector."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_CLOSING_SECONDS)


class _Recorded(Span):
    recording = True

    def __init__(self, inner: otel.Span) -> None:
        ids = inner.get_span_context()
        parent = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"
        super().__init__(Trace(parent, ids.trace_state.to_header()))
        self._inner = inner

    def note(self, attributes: Attributes) -> None:
        self._inner.set_attributes(attributes)

    def rename(self, name: str) -> None:
        self._inner.update_name(name)

    def event(self, name: str) -> None:
        self._inner.add_event(name)

    def fail(self, kind: str) -> None:
        self._inner.set_attribute("error.type", kind)
        self._inner.set_status(otel.StatusCode.ERROR)

    def end(self, error: BaseException | None = None) -> None:
        super().end(error)
        self._inner.end()


class _Exporter(SpanExporter):
    """Exports spans, and warns now and then while they are being lost. The SDK would warn at each try."""

    def __init__(self, endpoint: str, sdk_log: "_SdkLog") -> None:
        self._exporter = OTLPSpanExporter(endpoint)
        self._place = urlsplit(endpoint).netloc.rpartition("@")[2]  # the rest may hold a secret
        self._sdk_log = sdk_log
        self._warned_at = -float("inf")
        self._warned = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._sdk_log.status = None
        result: SpanExportResult = self._exporter.export(spans)
        if result is SpanExportResult.SUCCESS:
            if self._warned:
                log.info("the collector at %s takes traces again", self._place)
            self._warned = False
        elif time.monotonic() > self._warned_at + _QUIET_SECONDS:
            status = self._sdk_log.status
            trouble = f"answers {status}" if status else "is out of reach, or too slow"
            log.warning("traces are being lost: the collector at %s %s; see --otlp-endpoint", self._place, trouble)
            self._warned, self._warned_at = True, time.monotonic()
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()  # type: ignore[no-untyped-call]


class _SdkLog(logging.Handler):
    """Swallows the SDK's log, which repeats itself, and quotes keys and clients' headers."""

    source = ""  # the module that last complained
    status: int | None = None  # of the collector's refusal, which nothing else tells

    def emit(self, record: logging.LogRecord) -> None:
        self.source = record.name
        if record.name.startswith("opentelemetry.exporter") and isinstance(record.args, tuple):
            self.status = next((it for it in record.args if type(it) is int and 400 <= it < 600), self.status)
