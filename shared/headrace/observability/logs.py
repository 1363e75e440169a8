"""How services log. All that Python would print goes through one handler, tagged with the request at hand."""

import logging
import os
import select
import sys
import threading
import warnings
from contextvars import ContextVar
from types import TracebackType
from typing import TextIO

from headrace.observability import tracing
from headrace.observability.log_formats import Json, Text
from headrace.settings.common import CommonSettings

log = logging.getLogger(__name__)

_subject: ContextVar[tuple[str, str]] = ContextVar("subject", default=("", ""))


class about:
    """Tags every line that is logged inside its `with`, and in the tasks that are started there."""

    __slots__ = ("_subject", "_token")

    def __init__(self, request_id: str, job: str = "") -> None:
        self._subject = request_id, job

    def __enter__(self) -> None:
        self._token = _subject.set(self._subject)

    def __exit__(self, *_: object) -> None:
        _subject.reset(self._token)


def now_about(request_id: str) -> None:
    """Tag later lines with an id that was learnt on the way, to the end of the enclosing `about`."""
    _subject.set((request_id, ""))


def configure_logs(service: str, settings: CommonSettings, name: str | None = None) -> None:
    """Send all logging to stderr, in the chosen format. `name` tells this process from the others of its service."""
    terminal, level = sys.stderr.isatty(), logging.getLevelNamesMapping()[settings.log_level.upper()]
    as_text = settings.log_format == "text" or (settings.log_format == "auto" and terminal)
    coloured = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    common = service, name or "", _tags, level == logging.DEBUG
    handler = _Stderr()
    handler.setFormatter(Text(*common, dated=not terminal, coloured=coloured) if as_text else Json(*common))
    handler.setLevel(level)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for suffix in ("", "_aggregator", "_cli", "_controller", "_gateway", "_worker"):
        logging.getLogger(f"headrace{suffix}").setLevel(level)
    # No format shows these, and finding them is much of what a line costs.
    logging._srcfile, logging.logThreads, logging.logProcesses, logging.logMultiprocessing = None, False, False, False

    _capture_libraries(handler)
    _capture_the_interpreter()
    if not (as_text and terminal):
        for variable in ("HF_HUB_DISABLE_PROGRESS_BARS", "TQDM_DISABLE"):
            os.environ.setdefault(variable, "1")


class _Stderr(logging.StreamHandler[TextIO]):
    """Writes to stderr, but drops lines while its pipe is full: waiting would stop the event loop and heartbeat."""

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._is_full():
            self._dropped += 1
            return
        if self._dropped:
            news = "%d lines were dropped, since nothing was reading the log", (self._dropped,)
            self._dropped = 0
            super().emit(log.makeRecord(log.name, logging.WARNING, "", 0, *news, None))
        super().emit(record)

    def _is_full(self) -> bool:
        try:
            return not select.select([], [self.stream], [], 0)[1]
        except (OSError, ValueError):  # it is no file
            return False


def _tags() -> dict[str, str]:
    (request_id, job), trace = _subject.get(), tracing.current()
    tags = {"request_id": request_id, "job": job, "trace_id": trace.id if trace else ""}
    return {name: value for name, value in tags.items() if value}


def _capture_libraries(ours: logging.Handler) -> None:
    """Put our handler in place of those that transformers, torch and others add as they are imported."""

    def instead_of(handler: logging.Handler) -> logging.Handler:
        prints = type(handler) is logging.StreamHandler and handler.stream in (sys.stderr, sys.stdout)
        return ours if prints else handler

    class Logger(logging.Logger):
        def addHandler(self, hdlr: logging.Handler) -> None:
            super().addHandler(instead_of(hdlr))

    def is_new(record: logging.LogRecord) -> bool:
        """Pass each record once. A library's would come again through the root logger."""
        new = not hasattr(record, "written")
        record.written = True
        return new

    ours.addFilter(is_new)
    logging.setLoggerClass(Logger)
    for logger in list(logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            logger.handlers = [instead_of(handler) for handler in logger.handlers]


def _capture_the_interpreter() -> None:
    """Log Python's warnings, and the exceptions that nothing caught."""

    def warn(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object) -> None:
        logging.getLogger("py.warnings").warning("%s: %s (%s:%d)", category.__name__, message, filename, lineno)

    def crash(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        log.critical("stopping after an unexpected %s", kind.__name__, exc_info=error)

    def crash_of_thread(crashed: threading.ExceptHookArgs) -> None:
        if crashed.exc_type is not SystemExit:
            log.error("a thread ended with %s", crashed.exc_type.__name__, exc_info=crashed.exc_value)

    def unraisable(ignored: "sys.UnraisableHookArgs") -> None:
        log.warning("%s was ignored while cleaning up", ignored.exc_type.__name__, exc_info=ignored.exc_value)

    warnings.showwarning = warn  # type: ignore[assignment]
    sys.excepthook, threading.excepthook, sys.unraisablehook = crash, crash_of_thread, unraisable
