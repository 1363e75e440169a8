"""The neutral events of an answer, which each protocol writes in its own way, and the reader that makes them."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

from msgspec import Struct

from headrace.families import CALLS, MARKER, NAME, PATTERNS, PLACEHOLDER, THOUGHTS, CallForm
from headrace.messages import Choice, Finish, Logprob
from headrace.requests.constraints.arguments import read_json, read_xml
from headrace.requests.request import Calls, Forms, Thinking
from headrace.requests.scanner import Reading, Scanner

_DEFAULT_FORMS = Forms()
_BLOCK = 4096  # characters that are scanned at once, since each step copies the rest


class Start(Struct):
    prompt_logprobs: Sequence[Logprob]


class Reasoning(Struct):
    text: str


class Text(Struct):
    text: str


class ToolCall(Struct):
    index: int  # within the choice
    name: str | None  # only with its first piece
    arguments: str = ""


class Logprobs(Struct):
    logprobs: Sequence[Logprob]


class End(Struct):
    cause: Finish | Literal["tool_calls"]
    details: dict[str, Any] = {}  # what the task adds for the client, or the error


class Aside(Struct):
    """A draft's next piece, or a task's progress. Neither is a part of the answer."""

    details: dict[str, Any]


Event = Start | Reasoning | Text | ToolCall | Logprobs | Aside | End


def details_of(choice: Choice) -> dict[str, Any]:
    return choice.details | {"error": choice.error} if choice.error else choice.details


class ChoiceReader:
    """Splits one choice's text into reasoning, text and tool calls. However that is cut up, the parts are the same."""

    def __init__(
        self, thinking: Thinking, calls: Calls, prompt_logprobs: Sequence[Logprob] = (), forms: Forms = _DEFAULT_FORMS
    ) -> None:
        self._thinking, self._calls, self._forms = thinking, calls, forms
        self._thought, self._form = THOUGHTS[forms.thought], CALLS[forms.call]
        self._events: list[Event] = [Start(prompt_logprobs)]
        self._called = False  # whether it has made calls, and all are complete
        self._count = 0
        self._arguments: list[str] = []  # pieces of the latest call's, which are in no event yet
        self._scanner = Scanner()
        self._reading = self._reply()

    def read(self, text: str, logprobs: Sequence[Logprob] = (), end: End | None = None) -> list[Event]:
        """The events of the choice's next piece. Text that may yet become a marker waits, unless this is the end."""
        for at in range(0, len(text) or 1, _BLOCK):
            self._scanner.text += text[at : at + _BLOCK]
            self._scanner.ended = end is not None and at + _BLOCK >= len(text)
            next(self._reading, None)
            self._flush_arguments()
        events, self._events = self._events, []
        if logprobs:
            events.append(Logprobs(logprobs))
        if end:
            events.append(End("tool_calls", end.details) if end.cause == "stop" and self._called else end)
        return events

    def _reply(self) -> Reading[None]:
        """Read a thought and then a message, and again where a family's reply is a series of messages."""
        scanner, thought, form, hidden = self._scanner, self._thought, self._form, self._forms.hidden
        is_series = bool(thought.headers) and self._thinking != "never"
        ends = (thought.end,) * is_series + (form.marker,) * (self._calls == "anywhere" and not form.leading)
        begun = self._thinking == "begun"
        while True:
            if self._thinking != "never" and not begun:
                begun = bool(scanner.take((yield from scanner.starts((thought.start,), after_space=True))))
            if begun:
                yield from scanner.skip("\n")
                yield from scanner.until((thought.end,), self._add_reasoning, "\n", hidden)
                yield from scanner.skip("\n")
                begun = False
                if is_series:
                    continue
            starts = form.starts(formatted=self._calls == "instead")
            if self._calls != "never" and (yield from scanner.starts(starts)):
                break
            if is_series and (yield from scanner.starts((thought.sign, " to="))):  # a header, even an unknown one
                yield from scanner.until((MARKER.findall(thought.start)[-1],), lambda _: None)
                if self._calls == "instead" and not form.leading and (yield from scanner.starts(starts)):
                    break
            end = yield from scanner.until(ends, self._add_text, "\n", hidden)
            if not end:
                return
            if end == form.marker:
                break
        while head := (yield from scanner.search(_head_of(form))):
            self._flush_arguments()
            self._events.append(ToolCall(self._count, name := next(filter(None, head.groups()))))
            self._count += 1
            self._called = (yield from scanner.skip(" \n")) and (
                yield from read_xml(scanner, self._arguments.append, self._forms.texts.get(name, {}))
                if form.arguments == "xml"
                else read_json(scanner, self._arguments.append)
            )

    def _add_reasoning(self, text: str) -> None:
        self._events.append(Reasoning(text))

    def _add_text(self, text: str) -> None:
        self._events.append(Text(text))

    def _flush_arguments(self) -> None:
        text = "".join(self._arguments)
        self._arguments.clear()
        if self._events and isinstance(call := self._events[-1], ToolCall):
            call.arguments += text
        elif text:
            self._events.append(ToolCall(self._count - 1, None, text))


@cache
def _head_of(form: CallForm) -> re.Pattern[str]:
    """A pattern for a call's head, with a group for its name. Without a grammar, a model may space it in any way."""

    def pattern(part: str) -> str:
        if part in PATTERNS:
            return f"({PATTERNS[part]})" if part == NAME else PATTERNS[part]
        return r"\s*".join(map(re.escape, re.split(r"\s+", part)))

    heads = ["".join(map(pattern, PLACEHOLDER.split(it.strip()))) + r"(?=\{)" * it.endswith(NAME) for it in form.heads]
    return re.compile("|".join(heads))
