"""How services log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from headrace.settings.common import CommonSettings

_subject: ContextVar[tuple[str, str]] = ContextVar("subject", default=("", ""))


@contextmanager
def about(request_id: str, job: str = "") -> Iterator[None]:
    """Tags every line that is logged inside, and in the tasks that are started there."""
    token = _subject.set((request_id, job))
    try:
        yield
    finally:
        _subject.reset(token)


def configure_logs(service: str, settings: CommonSettings) -> None:
    logging.basicConfig(format=f"%(asctime)s {service} %(levelname)s %(message)s", level=logging.WARNING)
    for suffix in ("", "_aggregator", "_cli", "_controller", "_gateway", "_worker"):
        logging.getLogger(f"headrace{suffix}").setLevel(settings.log_level.upper())
