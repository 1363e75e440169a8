"""Reads text that arrives in pieces, with generators that yield whenever they must wait for more."""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from headrace.families import PATTERNS, PLACEHOLDER

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]


class Scanner:
    """Each method waits until more text could not change its result, so how the text is cut makes no difference."""

    def __init__(self) -> None:
        self.text = ""  # that has arrived, and has not been taken
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def skip(self, characters: str = "") -> Reading[bool]:
        """Take any of these characters, and return whether something follows them."""
        while True:
            self.text = self.text.lstrip(characters)
            if self.text or self.ended:
                return bool(self.text)
            yield

    def starts(self, forms: tuple[str, ...], after_space: bool = False) -> Reading[int]:
        """The length of the form that the text begins with, or 0. A form may have placeholders. This takes nothing."""
        whole, begun = _beginnings(forms, after_space)
        while not (found := whole.match(self.text)) and not self.ended and begun.fullmatch(self.text):
            yield
        return found.end() if found else 0

    def search(self, pattern: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        """Take everything up to the end of the pattern's first match."""
        while not (found := pattern.search(self.text)) and not self.ended:
            yield
        self.take(found.end() if found else len(self.text))
        return found

    def until(self, markers: tuple[str, ...], emit: Emit, trim: str = "", drop: tuple[str, ...] = ()) -> Reading[str]:
        """Emit the text before the first of the markers, take that too, and return it. At the end, return "".

        The characters of `trim` are left out next to the marker, and the strings of `drop` anywhere.
        """
        whole, begun, longest = _markers(markers + drop)
        while True:
            text, found = self.text, whole.search(self.text)
            waiting = None if self.ended else begun.search(text, max(len(text) - longest, 0))
            safe = waiting.start() if waiting else len(text)
            if found and found.start() < safe:
                before = self.take(found.end())[: found.start()]
                if before := before.rstrip(trim if found[0] in markers else ""):
                    emit(before)
                if found[0] in markers:
                    return found[0]
                continue
            if before := self.take(safe if self.ended or not markers else len(text[:safe].rstrip(trim))):
                emit(before)
            if self.ended:
                return ""
            yield


def _atoms(form: str) -> list[str]:
    """A pattern for each character of a form, and for each placeholder."""
    parts = PLACEHOLDER.split(form)
    return [it for part in parts for it in ([PATTERNS[part]] if part in PATTERNS else map(re.escape, part))]


@lru_cache(maxsize=256)
def _beginnings(forms: tuple[str, ...], after_space: bool) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for one of the forms, and for a text that may yet become one."""
    space = r"\s*" * after_space
    whole = "|".join("".join(_atoms(form)) for form in forms)
    begun = "|".join("".join(rf"(?:{it}|\Z)" for it in _atoms(form)) for form in forms)
    return re.compile(f"{space}(?:{whole})"), re.compile(f"{space}(?:{begun})")


@lru_cache(maxsize=256)
def _markers(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Patterns for one of the markers, and for a part of one that ends the text, and the longest one's length."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    begun = "|".join({re.escape(it[:length]) for it in markers for length in range(1, len(it))})
    return re.compile(whole or "(?!)"), re.compile(rf"(?:{begun or '(?!)'})\Z"), max(map(len, markers), default=0)
