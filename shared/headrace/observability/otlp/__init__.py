"""Decides whether a service sends traces, and where. OpenTelemetry is imported only if it does."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.observability import tracing
from headrace.observability.diagnosis.findings import install
from headrace.service import CannotStart, default_name
from headrace.settings.common import CommonSettings, is_http_url

log = logging.getLogger(__name__)

_PATH = "/v1/traces"


@contextmanager
def sending_traces(service: str, settings: CommonSettings, name: str | None = None) -> Iterator[None]:
    """Send traces during the block, if a collector is set. On leaving, send what is left, if that is quick."""
    if (endpoint := _endpoint(settings)) is None:
        yield
        return

    from headrace.observability.otlp.sender import Sender

    try:
        sender = Sender(endpoint, service, name or default_name())
    except ValueError as error:
        raise CannotStart(f"an OTEL_ variable has a bad value: {error}") from error
    tracing.record_with(sender.span)
    try:
        yield
    finally:
        tracing.record_with(None)
        sender.close()


def check_traces(settings: CommonSettings) -> None:
    """Raise CannotStart if --otlp-endpoint is set and traces cannot be sent."""
    if settings.otlp_endpoint and not _disabled() and (lack := _why_unavailable()):
        raise CannotStart(f"--otlp-endpoint is set, but {lack}")


def _endpoint(settings: CommonSettings) -> str | None:
    check_traces(settings)
    if _disabled():
        return None
    if settings.otlp_endpoint:
        return settings.otlp_endpoint.rstrip("/").removesuffix(_PATH) + _PATH
    whole, base = _variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"), _variable("OTEL_EXPORTER_OTLP_ENDPOINT")
    if not (whole or base) or "otlp" not in (_variable("OTEL_TRACES_EXPORTER").lower() or "otlp"):
        return None
    source = f"OTEL_EXPORTER_OTLP{'_TRACES' if whole else ''}_ENDPOINT"
    if (_variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("OTEL_EXPORTER_OTLP_PROTOCOL")).lower() == "grpc":
        why = "is for gRPC; give the collector's HTTP port, usually 4318, as --otlp-endpoint"
    elif not is_http_url(whole or base):
        why = "must look like http://HOST:4318"
    elif lack := _why_unavailable():
        why = f"is set, but {lack}"
    else:
        return whole or base.rstrip("/") + _PATH
    # Platforms set the standard variables for every program, so a bad one must not keep this one from serving.
    log.warning("no traces are sent: %s %s", source, why)
    return None


def _disabled() -> bool:
    return _variable("OTEL_SDK_DISABLED").lower() == "true"


def _why_unavailable() -> str | None:
    try:
        import headrace.observability.otlp.sender  # noqa: F401
    except ImportError:
        return f"OpenTelemetry is not installed; {install('traces')}"
    return None


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
