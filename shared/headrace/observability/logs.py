"""How services log. All that Python would print goes through one handler, as text or JSON, tagged with its request."""

import json
import logging
import os
import select
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from types import TracebackType
from typing import TextIO

from headrace.observability import tracing
from headrace.settings.common import CommonSettings

log = logging.getLogger(__name__)

Tags = Callable[[], dict[str, str]]

_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"
_COLOURS = {"DEBUG": _DIM, "INFO": "\x1b[32m", "WARNING": "\x1b[33m", "ERROR": "\x1b[31m", "CRITICAL": "\x1b[1;31m"}
_WITHHELD = "(--log-level debug shows its text)"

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


class _Format(logging.Formatter):
    """What both formats share. `tags` gives the ids of the work at hand. Only `verbose` shows exceptions' text."""

    def __init__(self, service: str, name: str, tags: Tags, verbose: bool) -> None:
        super().__init__()
        self._service, self._name, self._tags, self._verbose = service, name, tags, verbose

    def _message(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if record.name == "asyncio" and record.exc_info and not self._verbose:
            return message.partition("\n")[0]  # the lines after it quote the exception
        return message.rstrip()

    def _exception(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        if error is None:
            return ""
        return "".join(traceback.format_exception(error) if self._verbose else _without_text(error, set())).rstrip()


class Json(_Format):
    _encode = json.JSONEncoder(separators=(",", ":")).encode  # to ASCII, so that no terminal acts on it

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03}Z",
            "level": record.levelname,
            "service": self._service,
            "message": self._message(record),
            **self._tags(),
        }
        if self._name:
            fields["name"] = self._name
        if library := _library(record):
            fields["library"] = library
        if exception := self._exception(record):
            fields["exception"] = exception
        return self._encode(fields)


class Text(_Format):
    def __init__(self, service: str, name: str, tags: Tags, verbose: bool, *, dated: bool, coloured: bool) -> None:
        super().__init__(service, name, tags, verbose)
        # Names differ at their end: HOST-PID-1, HOST-PID-graph.
        self._source = _escaped(f"{service} {name.rpartition('-')[2]}".strip()).ljust(12)
        self._clock = "%Y-%m-%d %H:%M:%S" if dated else "%H:%M:%S"
        self._coloured = coloured

    def format(self, record: logging.LogRecord) -> str:
        clock = self._painted(time.strftime(self._clock, time.localtime(record.created)), _DIM)
        level = self._painted(record.levelname.ljust(7), _COLOURS.get(record.levelname, _PLAIN))
        library, tags = _library(record), self._tags()
        line = f"{clock} {level} {self._source} {_escaped((library and f'{library}: ') + self._message(record))}"
        if ids := " ".join(tags[name] for name in ("request_id", "trace_id") if name in tags):
            line += "  " + self._painted(f"[{_escaped(ids)}]", _DIM)
        exception = self._exception(record)
        return "\n    ".join([line, *map(_escaped, exception.split("\n"))]) if exception else line

    def _painted(self, text: str, colour: str) -> str:
        return colour + text + _PLAIN if self._coloured else text


def _library(record: logging.LogRecord) -> str:
    return "" if record.name.startswith("headrace") else record.name.removeprefix("py.").partition(".")[0]


def _escaped(text: str) -> str:
    """Escape unprintable characters, so that none can begin a line, move the cursor or reverse the text."""
    return text if text.isprintable() else "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def _without_text(error: BaseException, seen: set[int]) -> list[str]:
    """Format a traceback without the exceptions' messages, since most quote a value, which may be a prompt."""
    seen.add(id(error))
    lines = []
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    for inner in (cause, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())):
        if inner is not None and id(inner) not in seen:
            lines += [*_without_text(inner, seen), "which led to:\n"]
    kind = type(error)
    ours = kind.__module__.startswith(("headrace.service", "headrace.broker"))
    about_the_machine = ours or isinstance(error, OSError | ImportError | MemoryError)
    last = f"{kind.__name__}: {error}" if about_the_machine else f"{kind.__name__} {_WITHHELD}"
    return [*lines, "Traceback (most recent call last):\n", *traceback.format_tb(error.__traceback__), last + "\n"]
