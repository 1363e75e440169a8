"""How a log record is written: as text for a person, or as JSON for a program."""

import json
import logging
import time
import traceback
from collections.abc import Callable

Tags = Callable[[], dict[str, str]]

_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"
_COLOURS = {"DEBUG": _DIM, "INFO": "\x1b[32m", "WARNING": "\x1b[33m", "ERROR": "\x1b[31m", "CRITICAL": "\x1b[1;31m"}
_WITHHELD = "(--log-level debug shows its text)"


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
