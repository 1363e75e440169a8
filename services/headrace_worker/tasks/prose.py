"""Judge and refine free text: loops, the prompts of later passes, and echoes of them."""

import re
from collections.abc import Iterable

_TAIL = 2_400
# A stretch is stale if it was written before. Ordinary text reuses words, but seldom this many characters in a row.
_STRETCH = 24
_WINDOW = 600
_MIN_WINDOW = 324
_MIN_LOOP = 120
_ITEM_NUMBER = re.compile(r"^([ \t*#]{0,8}(?:[A-Z][a-z]{2,8} )?)\d{1,4}(?=[.):])", re.MULTILINE)
_WORD = re.compile(r"\w+")

_LEAKS = (
    "first attempt",
    "the draft",
    "this draft",
    "the instruction",
    "the request above",
    "improved version",
    "improved answer",
    "revised version",
    "revised answer",
    "keep what is right",
    "fix what is wrong",
    "add what is missing",
    "finished text only",
)


def _periodic_start(tail: str) -> int | None:
    """Where the second copy begins, if the text ends with three or more copies of something."""
    ending = tail[-_STRETCH:]
    earlier = len(tail) - 1
    for _ in range(8):
        at = tail.rfind(ending, 0, earlier)
        if at < 0:
            return None
        period, earlier = len(tail) - _STRETCH - at, at + _STRETCH - 1
        while at and tail[at - 1] == tail[at - 1 + period]:
            at -= 1
        # A rule, a row of a grid or a chanted line repeats for a while on purpose.
        wordy = len({word for word in _WORD.findall(tail[-period:]) if len(word) > 2}) >= 4
        if len(tail) - at >= max(3 * period, _MIN_LOOP if wordy else _MIN_WINDOW):
            return at + period
    return None


def _renumbered_start(tail: str) -> int | None:
    """The same for list items that differ only in their number, and so in the number's width."""
    blanked = _ITEM_NUMBER.sub(lambda found: found[1] + "0", tail)
    # The last line may stop in the middle of its number.
    blanked = blanked[: blanked.rfind("\n") + 1]
    start = _periodic_start(blanked) if len(blanked) >= _MIN_LOOP and not tail.startswith(blanked) else None
    if start is None:
        return None
    line = blanked.count("\n", 0, start) + (blanked[start - 1] != "\n")
    return sum(len(text) + 1 for text in tail.split("\n")[:line])


def _stale_start(tail: str) -> int | None:
    """Where the repetition begins, if most of the recent text is stale without being strictly periodic."""
    window = tail[-_WINDOW:]
    if len(window) < _MIN_WINDOW:
        return None
    first_seen: dict[str, int] = {}
    balance = lowest = start = 0
    for at in range(len(window) - _STRETCH + 1):
        balance += 1 if first_seen.setdefault(window[at : at + _STRETCH], at) < at else -1
        if balance <= lowest:
            lowest, start = balance, at + 1
    return len(tail) - len(window) + start if balance > 0 else None


def loop_start(text: str) -> int | None:
    """The offset from which `text` only repeats itself, or None. Only a bounded tail is looked at."""
    tail = text[-_TAIL:]
    if len(tail) < _MIN_LOOP:
        return None
    start = _periodic_start(tail) or _renumbered_start(tail) or _stale_start(tail)
    return None if start is None else len(text) - len(tail) + start


def refinement_prompt(instruction: str, draft: str) -> str:
    """The user message of the second pass. It ends with the instruction, since a small model obeys what came last."""
    return (
        f"First attempt:\n{draft.strip()}\n\n"
        "Keep what is right in it, fix what is wrong and add what is missing. "
        f"Reply with the finished text only, for this task:\n\n{instruction.strip()}"
    )


def reminder_prompt(instruction: str, demands: list[str]) -> str:
    """The user message for writing again, which ends with the rules that were broken."""
    return f"{instruction.strip()}\n\nMost important:\n" + "\n".join(demands)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _runs(words: list[str], size: int) -> list[tuple[str, ...]]:
    return [tuple(words[at : at + size]) for at in range(len(words) - size + 1)]


def _copies(words: list[str], instruction: list[str]) -> bool:
    """Whether nearly all of a text is runs of words from the instruction."""
    size = min(4, len(instruction), len(words))
    if not size or 2 * len(words) < min(len(instruction), 16):
        return False
    known, runs = set(_runs(instruction, size)), _runs(words, size)
    return sum(run in known for run in runs) >= 0.8 * len(runs)


def echoes(refined: str, instruction: str, draft: str, demands: Iterable[str] = ()) -> bool:
    """Whether the refinement leaks its prompt's wording or repeats the instruction, where the draft did not."""
    new, asked, old = _words(refined), _words(instruction), _words(draft)
    said, innocent = f" {' '.join(new)} ", f" {' '.join(asked)} | {' '.join(old)} "
    leaks = [*_LEAKS, *(" ".join(run) for demand in demands for run in _runs(_words(demand), 4))]
    if any(f" {leak} " in said and f" {leak} " not in innocent for leak in leaks):
        return True
    return _copies(new, asked) and not _copies(old, asked)
