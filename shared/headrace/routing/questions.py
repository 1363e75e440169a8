"""Finds the multiple-choice question that a prompt ends with, and the option that a reply names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from string import ascii_uppercase

from headrace.routing.intent import ANSWER_SLOT, CHOOSING, UNFINISHED, asks_to_choose

MAX_OPTIONS = 26
_TAIL_CHARACTERS = 30_000  # a question is looked for at the end of its prompt
_UNITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
# Each series has one label too many, so that a longer list is refused rather than cut short.
_LETTERS = (*ascii_uppercase, "AA")
_NUMERALS = tuple("x" * (number // 10) + _UNITS[number % 10] for number in range(1, MAX_OPTIONS + 2))
_SERIES = (
    _LETTERS,
    tuple(map(str.lower, _LETTERS)),
    tuple(map(str, range(1, MAX_OPTIONS + 2))),
    _NUMERALS,
    tuple(map(str.upper, _NUMERALS)),
)

_LABEL = r"(?:[ivx]{2,5}|[IVX]{2,5}|AA|aa|[A-Za-z]|[12]\d|[1-9])"
_MARKER = re.compile(
    r"(?<![^\s:?])(?<!-[->] )(?<!→ )(?:[-*•] ++)?(?:Option |Choice )?"
    rf"(?:(?P<open>[(\[])(?P<inner>{_LABEL})[)\]][.:]?"
    rf"|(?P<bare>{_LABEL})(?P<close>[. ]?\)|[.:](?=\s|[A-Z][a-z])|(?<=\n[A-Z])[.:]|(?<=[A-Z])\.(?=\d)"
    r"| [-\u2013] (?!\(?\w{1,2}\))))"
)
_UNCLOSED = re.compile(r"\([^()\]\n]*+\Z")
_ARRAY = re.compile(r"\b(?:choices|options)\"?\s*+[:=]\s*+\[([^\[\]]{3,5000}+)\]\s*+\}?", re.IGNORECASE)
_STRING = re.compile(r"\"([^\"]++)\"|'([^']++)'")
# A last line's "reply with (A), (B) or (C)" asks for a letter, and is no list of its own.
_LETTERS_ASKED = re.compile(r"\(?\bA\)?(?:(?:,? or |, ?|/)\(?[B-Z]\b\)?)++")
_MARKUP = re.compile(r"\*\*|\r")
_SIGN_OFF = re.compile(r"\n\W{0,20}+(?:thanks|thank you)(?: in advance)?\W*+\Z", re.IGNORECASE)
_BULLET = re.compile(r"[ \t]*+(?:[-*•○☐]|\[ \])[ \t]++(?:\[ \] )?(.+)")
_NEXT_TURN = re.compile(r"\n[#\s]{0,8}+(?:response|assistant|output):\s*+\Z", re.IGNORECASE)
_INLINE_END = re.compile(r"\s(?:Answer|ANSWER)\b")
_CUT_SHORT = re.compile(r"\w\. \w|\w (?:to|and|from|of|at|via|through|with|is|node|vertex|point)$|^(?:\S++ ){8}")
_SENTENCE_END = re.compile(r"(?:\?|(?<=\w{3})\.|(?<=\d)\.)(?= ++[A-Z])")

_REPLY_CHARACTERS = 2_000  # an answer is looked for at the start of a reply

_NAMED = (
    r"(?:\b(?i:option|choice|letter)\s)?[(\[]?(?P<label>[A-Za-z]|[12]\d|[1-9]|[ivx]{2,5}|[IVX]{2,5})"
    r"(?![\w'\u2019]|[.,]\d|-\w|\.\w\.)"
)
_VERDICT = re.compile(
    r"\b(?:(?:answer|option|choice)(?: to (?:this|the) question)?(?: is| would be| should be)\s*+:?|answer\s*+[:=]"
    r"|I (?:would )?(?:choose|pick|select))\s*+",
    re.IGNORECASE,
)
_LEADING = re.compile(_NAMED)
_ALTERNATIVE = re.compile(rf"[)\]]?\s*+(?:,|/|or\b|and\b)\s*+(?:or |and )?{_NAMED}(?=[)\].,]|\s*+$| (?:or|and|are)\b)")
_LISTED = re.compile(
    r"(?<!\S)[(\[]?([A-Z]|[IVX]{2,5}|(?:[a-z]|[ivx]{2,5})(?=\))|[12]\d|[1-9])[.)\]:](?!\d|\w\.)"
    r"|\b[Oo]ption ([A-Z]|[IVX]{2,5}|[12]\d|[1-9])\b"
)
_WORD_NEXT = re.compile(r" (?!is\b|because\b|since\b)\w|(?<=I), (?![A-Z]\b|because\b|since\b)| ?[=+^<>]")
_DENIAL = re.compile(r"\b(?:not|incorrect|wrong|isn't)\b", re.IGNORECASE)
_BY_POSITION = re.compile(
    r"\b(?:all|none|both|neither|either|any|each|one|two|three|some) (?:of )?(?:the )?(?:\w++ )?(?:above|below|these|"
    r"them|those|foregoing|preceding|previous|listed|mentioned|options|choices|answers)\b|^\W*+(?:all|both|neither)\W*+$"
    r"|^(?:all|both|none|neither)(?: \w++)? (?:is|are) (?:correct|true|right|false|wrong)|\b(?:as|the) above\b",
    re.IGNORECASE,
)
_ORDINAL = re.compile(
    r"\b(?:first|second|third|fourth|last|final|previous|next)(?: \w++)? (?:option|choice)s?\b", re.IGNORECASE
)
_WORKED_ANSWER = re.compile(r"(?is)\A.*\n[ \t]*+(?:answer|A):[^\n]*+\n\s*+(?=question\b|Q:)")
_WORDS = re.compile(r"-?\d++(?:[.,]\d++)*+|\w++|[+=<>%/^]")


def _words(text: str) -> str:
    return f" {' '.join(_WORDS.findall(text.lower()))} "


@dataclass(frozen=True, slots=True)
class Question:
    """A question's options and their labels. `spans` are the options' places in `prompt`."""

    labels: tuple[str, ...]
    options: tuple[str, ...]
    prompt: str = field(default="", compare=False, repr=False)
    spans: tuple[tuple[int, int], ...] = field(default=(), compare=False, repr=False)

    def reordered(self, order: Sequence[int]) -> "tuple[str, Question] | None":
        """Return the prompt with option `order[i]` under label `i`, and its question.

        Return None if moving the options could change their meaning, as it would for "both A and B".
        """
        if sorted(order) != list(range(len(self.options))):
            raise ValueError(f"{list(order)} is no order of {len(self.options)} options")
        if not self._movable():
            return None
        prompt, spans, done = "", [], 0
        for (start, end), index in zip(self.spans, order, strict=True):
            moved = self.prompt[slice(*self.spans[index])]
            prompt += self.prompt[done:start] + moved
            spans.append((len(prompt) - len(moved), len(prompt)))
            done = end
        prompt += self.prompt[done:]
        return prompt, Question(self.labels, tuple(self.options[index] for index in order), prompt, tuple(spans))

    def _movable(self) -> bool:
        if not self.spans:
            return False
        after = self.prompt[self.spans[-1][1] :]
        # Only the first line of the last option is known to be its own, so options of several lines stay.
        if any("\n" in self.prompt[start:end] for start, end in self.spans) or re.match(r"\n[ \t]*+[a-z]", after):
            return False
        # Stars at the edge of only some options may be their own, as in "**kwargs", and would be left behind.
        bold = {(self.prompt.endswith("**", 0, start), self.prompt.startswith("**", end)) for start, end in self.spans}
        if len(bold) > 1:
            return False
        label = f"(?:{'|'.join(self.labels)})"
        cited = rf"\b(?i:option|choice)s? \(?(?:{label}|(?i:{label})(?=\)))(?!\w)"
        if self.labels[0] == "1":  # an option's own figures are no labels
            in_option = rf"{cited}|^(?i:both |only )?\(?{label}\)?(?:,? (?:and|or|&) |, )\(?{label}\)?(?i: only)?$"
        else:
            joined = rf"\b{label}\)?(?:,? (?:and|n?or|&|but not) |, ?| ?\+ ?)\(?{label}\b"
            in_option = rf"{cited}|(?i:{joined}|(?<!\S)\({label}\))|^(?i:only |same as )?{label}(?i: only)?\.?$"
        if any(re.search(in_option, option) or _BY_POSITION.search(option) for option in self.options):
            return False
        stem = _WORKED_ANSWER.sub("", self.prompt[: self.spans[0][0]][-_TAIL_CHARACTERS:], count=1)
        # The first option's own label ends the stem.
        around = _LETTERS_ASKED.sub("", re.sub(r"(?:Option |Choice )?\S{1,8}\s{0,8}\Z", "", stem) + after)
        bracketed = "" if self.labels[0] == "1" else rf"|(?<!\S)(?<!answer is )\({label}\)"
        return not (re.search(cited + bracketed, around) or _ORDINAL.search(around))

    def named_in(self, reply: str) -> int | None:
        """Return the index of the option that `reply` settles on, or None if it names none or several."""
        reply = reply[:_REPLY_CHARACTERS].replace("*", "").replace("$", "").strip()
        verdicts = [self._opening(reply[found.end() :]) for found in _VERDICT.finditer(reply)]
        if settled := [named for named in verdicts if named]:
            named = set().union(*settled)
            return named.pop() if len(named) == 1 else None
        labels = (found[1] or found[2] for found in _LISTED.finditer(reply) if not self._within_option(found))
        listed = {index for label in labels for index in self._index(label)}
        if opening := self._opening(reply, by_prefix=False):
            named = opening | listed
        elif _DENIAL.search(reply) and not any(map(_DENIAL.search, self.options)):
            return None
        else:
            named = listed | self._quoted(reply)
        return named.pop() if len(named) == 1 else None

    def _within_option(self, found: re.Match[str]) -> bool:
        """Whether what looks like a label is part of an option's text, as in "World War I." or "John F. Kennedy"."""
        previous = re.search(r"\w++ \Z", found.string[max(0, found.start() - 30) : found.start()])
        return previous is not None and _words(previous[0] + found[0]) in "|".join(map(_words, self.options))

    def _index(self, label: str) -> set[int]:
        return {index for index, own in enumerate(self.labels) if own.lower() == label.lower()}

    def _opening(self, text: str, by_prefix: bool = True) -> set[int]:
        """The options that `text` starts by naming."""
        line = text.partition("\n")[0]
        found = _LEADING.match(line)
        exact = {index for index, option in enumerate(self.options) if _words(option) == _words(line) != "  "}
        if found and (named := self._index(found["label"])):
            bare = found.start("label") == 0
            if bare and exact and found["label"].isdigit():
                return exact
            # "A patient", "I think" and "2 apples" start with no label, unless the option's own text follows.
            # Other capitals are words only where an option starts in the same way, as "T cells" does.
            start = _words(" ".join(line.split()[:2]))
            letter = re.fullmatch("[B-HJ-Z]", found["label"]) and not any(
                _words(option).startswith(start) for option in self.options
            )
            wordlike = bare and not letter and _WORD_NEXT.match(line, found.end())
            if not wordlike or _words(line[found.end() :]) == _words(self.options[min(named)]):
                if other := _ALTERNATIVE.match(line, found.end()):
                    return named | self._index(other["label"])
                return set() if _DENIAL.search(line[found.end() : found.end() + 15]) and " is " in line[:14] else named
        if exact or not by_prefix or _DENIAL.match(line):
            return exact
        return self._quoted(line.partition(". ")[0])

    def _quoted(self, text: str) -> set[int]:
        """The options whose text occurs, the longest first so that "I and II" does not also name "I"."""
        said = _words(text)
        options = [_words(option) for option in self.options]
        named = set()
        for index in sorted(range(len(options)), key=lambda index: -len(options[index])):
            if options[index].strip() not in ("", "a", "i") and options[index] in said:
                named.add(index)
                said = said.replace(options[index], " | ")
        # A reply may be cut off in the middle of a long option.
        start = said.rstrip().rpartition(" ")[0]
        return named or {index for index, option in enumerate(options) if len(start) > 30 and option.startswith(start)}


def _starts_line(marker: re.Match[str]) -> bool:
    start = marker.start()
    return start == 0 or marker.string[max(0, start - 9) : start].rstrip(" \t")[-1:] == "\n"


def _last_run(text: str) -> list[re.Match[str]]:
    """Find the markers of the list that ends last: A, B, C... in one style, each on its own line or all inline."""
    runs: dict[tuple[object, ...], list[re.Match[str]]] = {}
    best: list[re.Match[str]] = []
    option_start = -1
    for marker in _MARKER.finditer(text):
        label = marker["inner"] or marker["bare"]
        starts_line = _starts_line(marker)
        if marker["close"] in (")", " )") and _UNCLOSED.search(text, max(0, marker.start() - 80), marker.start()):
            continue  # the end of a bracket, as in "(0, 1)"
        initial = marker.start() == option_start and not starts_line  # as in "C. A. A. Milne"
        option_start = marker.end() + 1 if starts_line or initial else -1
        for number, series in enumerate(() if initial else _SERIES):
            for own_lines in (True, False) if starts_line else (False,):
                key = (number, marker["open"], marker["close"], own_lines)
                if label == series[0]:
                    runs[key] = [marker]
                elif (run := runs.get(key)) and len(run) < len(series) and label == series[len(run)]:
                    run.append(marker)
                    # A list inside an option ("B. (1) heat (2) light") does not displace the list of options.
                    inside = bool(best) and best[-1].end() <= run[0].start() and not starts_line
                    nested = (
                        inside
                        and text.find("\n", best[-1].end(), marker.start()) < 0
                        and text.find("?", best[-1].end(), run[0].start()) < 0
                    )
                    if not nested and not (best and best[-1] is marker and len(best) >= len(run)):
                        best = run
    return best


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Narrow a span to the option in it, without the space, comma and "or" that lead to the next."""
    start = end - len(text[start:end].lstrip())
    return start, start + len(text[start:end].rstrip().rstrip(",;").removesuffix(" or").rstrip(",").rstrip())


def _is_running_text(stem: str, run: list[re.Match[str]], options: list[str]) -> bool:
    """Whether markers that start in the middle of a line are citations, figures or the parts of a sentence."""
    if not stem.rstrip(" \t").rpartition("\n")[2]:
        return False
    stem = stem[-200:].rstrip()
    before_last = run[-1].string[run[-2].end() : run[-1].start()].split()[-1:]
    if not stem.endswith((":", "?")) and (before_last == ["and"] or options[0] in ("or", "to", "vs", "vs.")):
        return True
    # In "go from C to A. Then go to B." the letters only end their sentences.
    if run[0]["close"] == "." and stem[-1:].isalnum() and not all(map(_starts_line, run[1:])):
        return run[0]["bare"] == "1" or any(_CUT_SHORT.search(option) for option in options[:-1])
    if (run[0]["inner"] or run[0]["bare"]) != "1" or stem.endswith((":", "?")):
        return False
    # A number after a word or a full stop is more often a reference: "as Lee showed [1]", "go to node 1."
    rounded = run[0][0].endswith(")")
    return not (rounded and (before_last == ["or"] or stem.endswith(".") or UNFINISHED.search(stem)))


def _labelled(text: str) -> Question | None:
    run = _last_run(text)
    if not 2 <= len(run) <= MAX_OPTIONS:
        return None
    spans = [_trimmed(text, one.end(), following.start()) for one, following in pairwise(run)]
    listing = text[run[0].start() : run[-1].end()]
    inline = "\n" not in listing
    last_start = len(text) - len(text[run[-1].end() :].lstrip())
    last = text[last_start:].partition("\n")[0]
    if end := _INLINE_END.search(last):
        last = last[: end.start()]
    # Where the other options are phrases, the last ends with its sentence, and what follows is an instruction.
    if inline and not any(text[end - 1] in ".?" or _SENTENCE_END.search(text, start, end) for start, end in spans):
        last = last[: end.end()] if (end := _SENTENCE_END.search(last)) else last
    spans.append(_trimmed(text, last_start, last_start + len(last)))
    options = [" ".join(text[start:end].split()) for start, end in spans]
    labels = tuple(marker["inner"] or marker["bare"] for marker in run)
    lettered = labels[0] in ("A", "a")
    stem, after = text[: run[0].start()], text[last_start + len(last) :].lstrip()
    if _is_running_text(stem, run, options):
        return None
    if inline and options[-1].endswith("?") and (CHOOSING.search(stem[-200:]) or " or " in listing):
        stem, options[-1], spans[-1] = stem + "?", options[-1][:-1], (spans[-1][0], spans[-1][1] - 1)
    # After a worked example, a last question without options is an open one.
    if re.match(r"(?is)\s*+(?:answer|A):\s*+\S.*?\n\s*+(?:question|Q):", after[:400]):
        return None
    if not asks_to_choose(stem, options, after, lettered):
        return None
    return Question(tuple(map(str.upper, labels)) if lettered else labels, tuple(options), spans=tuple(spans))


def _bulleted(text: str) -> Question | None:
    lines = text.rstrip().split("\n")
    end = next((at for at in range(len(lines), max(0, len(lines) - 5), -1) if _BULLET.match(lines[at - 1])), 0)
    start = end
    spans: list[tuple[int, int]] = []
    offset = sum(len(line) + 1 for line in lines[:end])
    while start and (found := _BULLET.match(lines[start - 1])):
        start -= 1
        offset -= len(lines[start]) + 1
        spans.append((offset + found.start(1), offset + found.start(1) + len(found[1].rstrip())))
    spans.reverse()
    options = [text[slice(*span)] for span in spans]
    if not 2 <= len(options) <= MAX_OPTIONS:
        return None
    if not asks_to_choose("\n".join(lines[:start]), options, "\n".join(lines[end:]), lettered=False):
        return None
    return Question(_LETTERS[: len(options)], tuple(options), spans=tuple(spans))


def _arrayed(text: str) -> Question | None:
    """Read options that are written as data sets store them: Choices: ['tin', 'wax']."""
    *_, found = None, *_ARRAY.finditer(text)
    if found is None or _STRING.sub("", found[1]).strip(", \n"):
        return None
    spans = [string.span() for string in _STRING.finditer(text, *found.span(1))]  # each moves with its own quotes
    options = [text[start + 1 : end - 1] for start, end in spans]
    own = [re.match(rf"\(?{label}[.)] *+", option) for label, option in zip(_LETTERS, options, strict=False)]
    if all(own):  # they carry their labels, as in ['A)21', 'B)24']
        spans = [(start + 1 + label.end(), end - 1) for (start, end), label in zip(spans, own, strict=False) if label]
        options = [text[start:end] for start, end in spans]
    stem, after = text[: found.start()], text[found.end() :]
    if not 2 <= len(options) <= MAX_OPTIONS or not (ANSWER_SLOT.fullmatch(after) if after else "?" in stem[-50:]):
        return None
    if not asks_to_choose(f"{stem}Options:", options, after, lettered=False):
        return None
    return Question(_LETTERS[: len(options)], tuple(options), spans=tuple(spans))


def _place_in(prompt: str, index: int) -> int:
    """Where a character of the prompt's tail, read without its markup, stands in the prompt itself."""
    start = max(0, len(prompt) - _TAIL_CHARACTERS)
    place = start + index
    for markup in _MARKUP.finditer(prompt, start):
        if markup.start() > place:
            break
        place += len(markup[0])
    return place


def read_question(prompt: str) -> Question | None:
    """The multiple-choice question that `prompt` ends with, if it does."""
    text = _MARKUP.sub("", prompt[-_TAIL_CHARACTERS:])
    body, end, last = _NEXT_TURN.sub("", _SIGN_OFF.sub("", text)).rstrip().rpartition("\n")
    if body and not _MARKER.search(_LETTERS_ASKED.sub("", last)) and not (_BULLET.match(last) or _ARRAY.search(last)):
        last = _LETTERS_ASKED.sub("a letter", last)
    text = body + end + last
    question = _labelled(text) or _bulleted(text) or _arrayed(text)
    if question is None:
        return None
    spans = tuple((_place_in(prompt, start), _place_in(prompt, end - 1) + 1) for start, end in question.spans)
    return replace(question, prompt=prompt, spans=spans)
