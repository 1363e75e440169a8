"""The neutral events of an answer, which each protocol writes in its own way, and the reader that makes them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct

from headrace.messages import Choice, Finish, Logprob
from headrace.requests.request import Calls, Thinking
from headrace.tokenizer import CALL, THINK, THINK_END

# The grammar fixes a call's framing to the byte.
_HEAD = re.compile(r'\{"name": "([^"]+)", "arguments": ')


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


Event = Start | Reasoning | Text | ToolCall | Logprobs | End


def details_of(choice: Choice) -> dict[str, Any]:
    return choice.details | {"error": choice.error} if choice.error else choice.details


class ChoiceReader:
    """Splits one choice's text into reasoning, text and tool calls. However that is cut up, the parts are the same.

    Each state takes what it can from the text in hand, and returns whether the next should go on.
    """

    def __init__(self, thinking: Thinking, calls: Calls, prompt_logprobs: Sequence[Logprob] = ()) -> None:
        self._calls = calls
        self._text = ""
        self._events: list[Event] = [Start(prompt_logprobs)]
        self._state: Callable[[bool], bool] = self._beginning
        if thinking != "never":
            self._state = self._before_thinking if thinking == "possible" else self._opening_thinking
        self._count = 0
        self._depth = 0
        self._in_string = self._escaped = False

    def read(self, text: str, logprobs: Sequence[Logprob] = (), end: End | None = None) -> list[Event]:
        """The events of the choice's next piece. Text that may yet become a marker waits, unless this is the end."""
        self._text += text
        while self._text and self._state(end is not None):
            pass
        events, self._events = self._events, []
        if logprobs:
            events.append(Logprobs(logprobs))
        if end:
            called = end.cause == "stop" and self._count > 0 and self._state == self._head
            events.append(End("tool_calls", end.details) if called else end)
        return events

    def _before_thinking(self, last: bool) -> bool:
        text = self._text.lstrip()
        if text.startswith(THINK):
            self._text, self._state = text[len(THINK) :], self._opening_thinking
        elif last or not THINK.startswith(text):
            self._state = self._beginning
        return self._state != self._before_thinking

    def _opening_thinking(self, last: bool) -> bool:
        return self._skip_lines(self._thinking)

    def _thinking(self, last: bool) -> bool:
        text, found = self._until(THINK_END, last)
        self._events += [Reasoning(text)] if text else []
        if found:
            self._state = self._after_thinking
        return found

    def _after_thinking(self, last: bool) -> bool:
        return self._skip_lines(self._beginning)

    def _beginning(self, last: bool) -> bool:
        if self._calls == "anywhere" or (self._calls == "instead" and self._text.startswith(CALL)):
            self._state = self._preface
        elif self._calls == "never" or last or not CALL.startswith(self._text):
            self._state = self._content
        return self._state != self._beginning

    def _content(self, last: bool) -> bool:
        self._events.append(Text(self._text))
        self._text = ""
        return False

    def _preface(self, last: bool) -> bool:
        text, found = self._until(CALL, last)
        self._events += [Text(text)] if text else []
        if found:
            self._state = self._head
        return found

    def _head(self, last: bool) -> bool:
        if head := _HEAD.search(self._text):
            self._events.append(ToolCall(self._count, head[1]))
            self._count += 1
            self._text, self._state = self._text[head.end() :], self._arguments
        return bool(head)

    def _arguments(self, last: bool) -> bool:
        end = len(self._text)
        for at, character in enumerate(self._text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    end, self._state = at + 1, self._head
                    break
        if self._events and isinstance(call := self._events[-1], ToolCall):
            call.arguments += self._text[:end]
        else:
            self._events.append(ToolCall(self._count - 1, None, self._text[:end]))
        self._text = self._text[end:]
        return True

    def _skip_lines(self, following: Callable[[bool], bool]) -> bool:
        self._text = self._text.lstrip("\n")
        if self._text:
            self._state = following
        return True

    def _until(self, marker: str, last: bool) -> tuple[str, bool]:
        """Takes the text before `marker`, less the line ends next to it. Holds back what may yet become either."""
        before, found, after = self._text.partition(marker)
        if found:
            self._text = after
            return before.rstrip("\n"), True
        if not last:
            start = before.rfind("<", -len(marker))
            before = (before[:start] if start >= 0 and marker.startswith(before[start:]) else before).rstrip("\n")
        self._text = self._text[len(before) :]
        return before, False
