"""Splits a chat reply into thinking, content and tool calls. However the text is cut up, the parts are the same."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.markers import CALL, THINK, THINK_END
from headrace.requests.shape import Calls, Thinking

# The grammar fixes a call's framing to the byte.
_HEAD = re.compile(r'\{"name": "([^"]+)", "arguments": ')


@dataclass(slots=True)
class Call:
    index: int
    name: str | None  # only with its first piece
    arguments: str = ""


@dataclass(slots=True)
class Parts:
    thinking: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class MessageReader:
    """Each state takes what it can from the text in hand, and returns whether the next should go on."""

    def __init__(self, thinking: Thinking, calls: Calls) -> None:
        self._calls = calls
        self._text = ""
        self._state: Callable[[Parts, bool], bool] = self._beginning
        if thinking != "never":
            self._state = self._before_thinking if thinking == "possible" else self._opening_thinking
        self._count = 0
        self._depth = 0
        self._in_string = self._escaped = False

    @property
    def called(self) -> bool:
        """Whether the text so far ends after a whole call."""
        return self._count > 0 and self._state == self._head

    def read(self, text: str, last: bool = False) -> Parts:
        self._text += text
        parts = Parts()
        while self._text and self._state(parts, last):
            pass
        return parts

    def _before_thinking(self, parts: Parts, last: bool) -> bool:
        text = self._text.lstrip()
        if text.startswith(THINK):
            self._text, self._state = text[len(THINK) :], self._opening_thinking
        elif last or not THINK.startswith(text):
            self._state = self._beginning
        return self._state != self._before_thinking

    def _opening_thinking(self, parts: Parts, last: bool) -> bool:
        return self._skip_lines(self._thinking)

    def _thinking(self, parts: Parts, last: bool) -> bool:
        text, found = self._until(THINK_END, last)
        parts.thinking += text
        if found:
            self._state = self._after_thinking
        return found

    def _after_thinking(self, parts: Parts, last: bool) -> bool:
        return self._skip_lines(self._beginning)

    def _beginning(self, parts: Parts, last: bool) -> bool:
        if self._calls == "anywhere" or (self._calls == "instead" and self._text.startswith(CALL)):
            self._state = self._preface
        elif self._calls == "never" or last or not CALL.startswith(self._text):
            self._state = self._content
        return self._state != self._beginning

    def _content(self, parts: Parts, last: bool) -> bool:
        parts.content += self._text
        self._text = ""
        return False

    def _preface(self, parts: Parts, last: bool) -> bool:
        text, found = self._until(CALL, last)
        parts.content += text
        if found:
            self._state = self._head
        return found

    def _head(self, parts: Parts, last: bool) -> bool:
        if head := _HEAD.search(self._text):
            parts.calls.append(Call(self._count, head[1]))
            self._count += 1
            self._text, self._state = self._text[head.end() :], self._arguments
        return bool(head)

    def _arguments(self, parts: Parts, last: bool) -> bool:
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
        if not parts.calls:
            parts.calls.append(Call(self._count - 1, None))
        parts.calls[-1].arguments += self._text[:end]
        self._text = self._text[end:]
        return True

    def _skip_lines(self, following: Callable[[Parts, bool], bool]) -> bool:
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
