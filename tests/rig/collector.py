"""Receives OTLP over HTTP on loopback, and decodes it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2

from rig.stack import wait_for


@dataclass(frozen=True)
class Span:
    name: str
    trace: str
    id: str
    parent: str
    state: str
    kind: str
    start: int
    end: int
    failed: bool
    attributes: dict[str, Any]
    events: list[str]
    resource: dict[str, Any]


class Collector:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.posts: list[tuple[str, dict[str, str], bytes]] = []  # path, headers and body
        self.status = 200
        self.answering = threading.Event()
        self.answering.set()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body, status = self.rfile.read(int(self.headers["Content-Length"])), collector.status
                collector.posts.append((self.path, {name.lower(): it for name, it in self.headers.items()}, body))
                if collector.answering.is_set() and status == 200:
                    collector.spans += _decoded(body)
                collector.answering.wait()
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_: Any) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # a sender that was killed
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    def matching(self, condition: Callable[[Span], bool], count: int) -> list[Span]:
        """Once there are so many, in the order of their starts."""
        wait_for(lambda: sum(map(condition, self.spans)) >= count, f"{count} spans")
        return sorted(filter(condition, self.spans), key=lambda span: span.start)

    def trace(self, id: str, count: int) -> list[Span]:
        return self.matching(lambda span: span.trace == id, count)


def _decoded(body: bytes) -> list[Span]:
    return [
        Span(
            it.name,
            it.trace_id.hex(),
            it.span_id.hex(),
            it.parent_span_id.hex(),
            it.trace_state,
            trace_pb2.Span.SpanKind.Name(it.kind).removeprefix("SPAN_KIND_").lower(),
            it.start_time_unix_nano,
            it.end_time_unix_nano,
            it.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
            _mapping(it.attributes),
            [event.name for event in it.events],
            _mapping(source.resource.attributes),
        )
        for source in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in source.scope_spans
        for it in scope.spans
    ]


def _mapping(attributes: Any) -> dict[str, Any]:
    return {it.key: _value(it.value) for it in attributes}


def _value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    return [_value(it) for it in value.array_value.values] if kind == "array_value" else getattr(value, kind)
