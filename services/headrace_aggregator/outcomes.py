"""What the log and the traces say of a request that has settled."""

import logging
import time

from headrace.broker.records import State
from headrace.messages import Request, Status
from headrace.observability import tracing
from headrace.observability.logs import about

log = logging.getLogger(__name__)


def settled_alone(request: Request) -> None:
    """A script took its one result for the answer."""
    _report(request, "completed", 0, None)


def assembled(state: State, status: Status, began: float) -> None:
    _report(state.request, status, len(state.failures), began)


def _report(request: Request, status: Status, failures: int, began: float | None) -> None:
    level = logging.DEBUG if "row" in request.edge else logging.INFO  # a batch has one line, and an error file
    with about(request.id), tracing.span("settle", request.trace, start=began) as span:
        failed = f"; {failures} of {len(request.outlines)} prompts failed" if failures and status != "failed" else ""
        log.log(level, "%s after %.3f s%s", status, max(time.time() - request.created, 0), failed)
        if span.recording:
            span.note({tracing.REQUEST_ID: request.id, "headrace.status": status, "headrace.failures": failures})
            if status in ("failed", "expired"):
                span.fail(status)
