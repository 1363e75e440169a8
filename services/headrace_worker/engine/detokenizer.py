"""Turns one choice's tokens into text that is safe to send. Its state follows from the tokens."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from headrace.tokenizer import Tokenizer

_BROKEN = "\ufffd"
_CONTEXT = 4  # tokens; some tokenizers spell a token by what precedes it
_LONGEST_WAIT = 16  # tokens without a whole character; beyond that the bytes are simply invalid


@lru_cache(maxsize=8)
def _pieces(tokenizer: Tokenizer, keep_special: bool) -> Callable[[int], str]:
    """Make a cached look-up of a token's text. It gives nothing where that text depends on the tokens around it."""
    decode = tokenizer.decode_reply if keep_special else tokenizer.decode

    @cache
    def piece(token: int) -> str:
        text = decode([token]) if tokenizer.is_byte_level else ""
        return "" if _BROKEN in text else text

    return piece


class Detokenizer:
    """Decodes tokens as they come. It holds back half a character, and whatever may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: "Stops", keep_special: bool) -> None:
        self.stops = stops
        self._decode = tokenizer.decode_reply if keep_special else tokenizer.decode
        self._piece = _pieces(tokenizer, keep_special)
        self._window = list(prompt[-_CONTEXT:])
        if (text := self._decode(self._window)).endswith(_BROKEN):
            self._window, text = [], ""
        self._context = len(self._window)  # tokens of the window that were there when it last ended on a character
        self._read = len(text)  # characters of the window already taken

    def add(self, tokens: Sequence[int], may_stop: bool = True) -> list[str]:
        """The text that each of these tokens releases. A character that is never completed is dropped."""
        texts = list(map(self._piece, tokens))
        if texts and all(texts) and len(self._window) == self._context:  # all are whole characters
            self._window, self._context, self._read = [tokens[-1]], 1, len(texts[-1])
        elif len(tokens) > 1:
            half = len(tokens) // 2
            return self.add(tokens[:half], may_stop) + self.add(tokens[half:], may_stop)
        else:
            texts = list(map(self._decode_next, tokens))
        return [self.stops.release(text, may_stop) for text in texts] if self.stops.strings else texts

    def _decode_next(self, token: int) -> str:
        window = self._window
        window.append(token)
        text = self._decode(window)
        whole = text.rstrip(_BROKEN) if len(window) - self._context < _LONGEST_WAIT else text
        fresh = whole[self._read :]
        if fresh and len(whole) == len(text):
            del window[: self._context]
            self._context, self._read = len(window), len(self._decode(window))
        else:
            self._read += len(fresh)
            if len(window) - self._context >= _LONGEST_WAIT:  # a run of tokens that spell nothing
                del window[self._context :]
                self._read = len(self._decode(window))
        return fresh


class Stops:
    """Cuts a text at its first stop string, however it arrives."""

    def __init__(self, stop: Sequence[str], inclusive: bool = False) -> None:
        self._inclusive = inclusive
        self.strings = [text for text in stop if text]
        self._held = ""
        self.stopped: str | None = None  # by this string

    def flush(self) -> str:
        rest, self._held = self._held, ""
        return rest

    def release(self, fresh: str, may_stop: bool = True) -> str:
        text = self._held + fresh
        # The stop string that is complete first wins, so that the cut does not depend on token boundaries.
        found = [(at + len(stop), at) for stop in self.strings if (at := text.find(stop)) >= 0]
        if found and may_stop:
            end, start = min(found)
            self.stopped, self._held = text[start:end], ""
            return text[: end if self._inclusive else start]
        cut = min(_start_of_prefix(text, stop) for stop in self.strings)
        self._held = text[cut:]
        return text[:cut]


def _start_of_prefix(text: str, stop: str) -> int:
    """Find where the longest ending of `text` starts that is a beginning of `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
