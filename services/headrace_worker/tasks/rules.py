"""Read the rules that a program can check out of an English instruction, and tell which of them a text breaks.

A rule that is missed costs little, while one that is misread steers the model wrongly. So doubtful wording gives none.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from headrace_worker.tasks.sentences import BETWEEN, BLANK, Sentence, sentences_of

_MAX_RULES = 24
_NEARBY = 200  # characters before an amount that can qualify it


@dataclass(frozen=True)
class Rule:
    demand: str  # an order to the model, as a whole sentence
    holds: Callable[[str], bool] = field(compare=False)


_NUMBERS = {"one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9}
_NUMBERS |= {"ten": 10, "eleven": 11, "twelve": 12, "fifteen": 15, "twenty": 20, "thirty": 30, "fifty": 50}
_NUMBERS |= {"a single": 1, "once": 1, "twice": 2, "thrice": 3}
_NUMBER = rf"(?:\d{{1,2}},\d{{3}}|\d{{1,5}}|{'|'.join(_NUMBERS)})"
_BOUNDS: dict[str, Callable[[int], tuple[float, float]]] = {
    "at least|not? (?:less|fewer) than|(?:a )?minimum(?: of)?": lambda n: (n, math.inf),
    "at most|not? (?:more|longer) than|(?:a )?max(?:imum)?(?: of)?|up to|within": lambda n: (0, n),
    "(?:more|longer) than|over|exceed(?:ing)?": lambda n: (n + 1, math.inf),
    "(?:less|fewer|shorter) than|under|below": lambda n: (0, n - 1),
    "exactly|precisely|only|just": lambda n: (n, n),
    "about|around|roughly|approximately": lambda n: (round(0.75 * n), round(1.25 * n)),
}
_AMOUNT = (
    rf"\b(?:(?P<bound>{'|'.join(_BOUNDS)}) )?(?:between )?(?P<number>{_NUMBER})\b"
    rf"(?:(?: to | and | or | ?[-\u2013] ?)(?P<upper>{_NUMBER})\b)?(?P<more>\+| or more| or less| or fewer)?"
)
_OR_MORE = r"(?P<after> or (?:more|longer|less|fewer|shorter)| at (?:least|most)| max(?:imum)?| minimum)?"
_POINTING = re.compile(r"\b(?:the|these|this|those|following|first|last|next|by|are|wrote|i have) $")


def _counter(pattern: str) -> Callable[[str], int]:
    return lambda text: len(re.findall(pattern, text, re.MULTILINE))


# For each unit: how an instruction names it, what the model is told, and how to count it.
_UNITS: dict[str, tuple[str, Callable[[str], int]]] = {
    "word": ("words", _counter(r"\w+(?:['\u2019-]\w+)*")),
    "character": ("characters", len),
    "sentence": ("sentences", _counter(r"[^\W\d][^\w\s]{0,3}[.!?][\"'”)*]{0,3}(?=\s+[^a-z\s]|\s*\Z)|\w\Z")),
    "paragraph": ("paragraphs, with a blank line between them", _counter(r"(?:\A|\n\n)[^\w\n]{0,20}\w")),
    "line": ("lines", _counter(r"^[^\w\n]*\w")),
    "bullet(?: ?point)?": ('bullet points, each on a line that starts with "* "', _counter(r"^[ \t]*[-*•] ")),
    "place ?holder": ("placeholders in square brackets, such as [name]", _counter(r"\[[^\[\]\n]+\]")),
    "hashtag": ("hashtags", _counter(r"(?<!\S)#\w")),
}
_MARKS = {
    "comma": ",",
    "semicolon": ";",
    "exclamation (?:mark|point)": "!",
    "question mark": "?",
    "em[- ]dash(?:e)?": "—",
}

_WORD = r"(?!(?:and|or|in|that|which|of|to|with|from|for|you|is|are|at|a|an|as|should|must|can|do)\b)[a-z][\w-]*+"
_QUOTES = rf"{BLANK}(?:(?:{BETWEEN}| ){BLANK})*+"
# Words that an instruction names: in quotes after a noun, bare after a noun, or in quotes after a verb.
_NAMED = (
    r"\b(?:(?:key ?)?word|term|phrase|item)s?(?: like| such as| of)?:? \[?(?P<quoted>" + _QUOTES + ")"
    r"|\b(?:(?:the|these|following) (?:key ?)?(?:word|term)s?:?|keywords?:?|(?:words|items):) "
    rf"(?P<listed>{_WORD}(?:, ?{_WORD}(?=,| and | or |\.|$))*+"
    rf"(?:,? (?:and|or) {_WORD}(?=\.|$| (?:in|can|must|should)))?)"
    r"|\b(?:use|using|say|saying|mention|mentioning|include|including|contain) (?P<said>" + _QUOTES + ")"
)
_USING = (
    r"\b(?:us(?:e|es|ed|ing)|includ\w+|contain\w*|mention\w*|appear\w*|incorporat\w+|work in|say\w*|ha(?:ve|s)|with)\b"
)
_NOT_DEMANDED = r"\b(?:what|how|instead|replace|either|one of|if|(?:after|before) the word)\b"
_REPLY = r"(?:response|answer|reply|output|text|everything|whole|entire)"


def _value(number: str) -> int:
    return _NUMBERS.get(number) or int(number.replace(",", ""))


def _range(sentence: Sentence, amount: re.Match[str], default: str) -> tuple[float, float]:
    """The least and the most that a match of `_AMOUNT` allows. `default` is the bound of a number that has none."""
    number = _value(amount["number"])
    if amount["upper"]:
        return number, _value(amount["upper"])
    bound = amount["bound"] or default
    if tail := amount["more"] or amount["after"]:
        bound = "at least" if re.search(r"\+|more|longer|least|minimum", tail) else "at most"
    low, high = next(limits(number) for pattern, limits in _BOUNDS.items() if re.fullmatch(pattern, bound))
    before = sentence.bare[: amount.start()][-_NEARBY:]
    if re.search(r"(?:\bnot|n't|never|without|avoid)(?: (?!and\b|but\b)\S+){0,5} $", before):
        if re.match("more|longer|over|exceed", bound):
            return 0, low - 1
        if re.match("less|fewer|shorter|under|below", bound):
            return high + 1, math.inf
    return low, high


def _amount(low: float, high: float) -> str:
    if low == high:
        return f"exactly {low}"
    if high == math.inf:
        return f"at least {low}"
    return f"between {low} and {high}" if low else f"at most {high}"


def _counted(demand: str, count: Callable[[str], int], low: float, high: float) -> Rule:
    return Rule(demand, lambda text: low <= count(text) <= high)


def _lengths(sentence: Sentence) -> Iterator[Rule]:
    """Rules for how many words, sentences, bullet points and so on the reply has."""
    for unit, (name, count) in _UNITS.items():
        for found in sentence.find(rf"{_AMOUNT}[- ](?:(?:short|markdown|different|full) )?{unit}s?\b{_OR_MORE}"):
            before, after = sentence.bare[: found.start()][-_NEARBY:], sentence.bare[found.end() :]
            of_a_part = re.search(r"\b(?:each|every|per|titles?|headlines?)\b", before + after[:20])
            of_the_material = _POINTING.search(before)
            limited = re.search(r"\b(?:limit|keep|restrict)\b.* (?:to|of) $", before)
            bounded = limited or any(found.group("bound", "upper", "more", "after"))
            if unit in ("word", "character", "line"):  # "five words that rhyme" and "two characters" are no lengths
                introduced = bounded or re.search(r"\b(?:in|an?) $", before)
                if not introduced or re.match(r" (?:that|which|with|in (?:all|cap)|from|for|of|who)\b", after):
                    continue
                if unit == "character" and not re.search(r"\d\d", found[0]):
                    continue
            if not (of_a_part or of_the_material):
                default = {"word": "about", "character": "at most", "place ?holder": "at least"}.get(unit, "exactly")
                low, high = _range(sentence, found, "at most" if limited else default)
                yield _counted(f"Write {_amount(low, high)} {name}.", count, low, high)


def _occurrences(phrase: str, text: str) -> int:
    return len(re.findall(rf"(?<!\w){re.escape(phrase)}(?!\w)", text, re.IGNORECASE))


def _words(sentence: Sentence) -> Iterator[Rule]:
    """Rules for words that must appear, must not, or must appear so many times."""
    lists = list(sentence.find(_NAMED))
    for found, following in zip(lists, [*lists[1:], None], strict=False):
        if _EDGE.search(sentence.bare, max(found.start() - 60, 0), found.start()):
            continue
        often = re.compile(rf"{_AMOUNT}(?: times?\b|(?<=[ni]ce)){_OR_MORE}").search(
            sentence.bare, found.end(), following.start() if following else len(sentence.bare)
        )
        for item in filter(None, sentence.items(*found.span(found.lastgroup or 0))):
            count = partial(_occurrences, item)
            if often:
                low, high = _range(sentence, often, "at least")
                yield _counted(f'Use the word "{item}" {_amount(low, high)} times.', count, low, high)
            elif sentence.denies(found):
                yield _counted(f'Never use the word "{item}".', count, 0, 0)
            elif sentence.has(_USING) and not sentence.has(_NOT_DEMANDED):
                yield _counted(f'Use the word "{item}".', count, 1, math.inf)


_EDGE = re.compile(
    r"\b(?:(?P<start>start|begin|open|first (?:word|sentence|line))|end|finish|close|conclude|sign off"
    r"|(?:last|final) (?:word|sentence|line))(?:s|ing|ning)?\b"
)


def _edges(sentence: Sentence) -> Iterator[Rule]:
    """Rules for the phrase that begins or ends the reply."""
    if sentence.has(rf"\b(?:each|every|paragraphs?|words that|{_POSTSCRIPT})"):
        return
    link = r"(?:[^\"]{0,50}?\b(?:with|be|is|read|by saying)\b)"
    naming = r"(?: (?:the|this|these|following|exact|exactly|like|as|phrase|words?|sentence|question|line|text|of)\b)*+"
    given = rf"(?::? (?P<quoted>{BLANK})|: (?P<rest>[^\"]{{2,150}}$))"
    for found in sentence.find(_EDGE.pattern + link + naming + given):
        if sentence.denies(found):
            continue
        [phrase] = sentence.items(*found.span("quoted")) if found["quoted"] else [sentence.text[found.start("rest") :]]
        side, at_edge = ("Begin", str.startswith) if found["start"] else ("End", str.endswith)
        yield Rule(f"{side} with these exact words: {phrase}", partial(_has_at_edge, at_edge, phrase))


def _has_at_edge(at_edge: Callable[[str, str], bool], phrase: str, text: str) -> bool:
    return at_edge(*(it.lower().strip(' \n"“”*.') for it in (text, phrase)))


def _letters(sentence: Sentence) -> Iterator[Rule]:
    """Rules for letter case and punctuation."""
    for name, mark in _MARKS.items():
        for found in filter(sentence.denies, sentence.find(rf"\b{name}s?\b(?![- ](?:splice|separated))")):
            if not sentence.has(r"\b(?:oxford|serial|too many|unnecessary)\b"):
                yield _counted(f"Use no {found[0].removesuffix('s')}s at all.", _counter(re.escape(mark)), 0, 0)
    if sentence.has(r"\b(?:some|few|times|first letter|at (?:least|most)|than|except)\b|\b(?:title|heading)s? in\b"):
        return
    lower = r"(?:lower[- ]?cased?|small(?= letters))\b(?: letters| characters)?"
    upper = r"(?:upper[- ]?cased?|caps|capital(?= letters?))\b(?: letters?| characters)?"
    wholly = r"\b(?:all|only|entirely|in|be|use|using)[- ]{0}|\b{0} only\b".format
    any_capital = rf"\b(?<!all[- ])(?:{upper}|capitals\b|capitali[sz](?:ed|ation|e any)\w*)"
    every_capital = (
        r"\b(?:in|all) capitals\b(?! of)|\bcapitali[sz]e (?:every|each|all|all the) letters?\b"
        r"|\b(?:every|all|all the) letters?\b[\w ]{0,40} capitali[sz]ed"
    )
    if sentence.asks(wholly(lower)) or sentence.forbids(any_capital):
        yield Rule("Write in lowercase letters only, with no capital letter at all.", lambda text: text == text.lower())
    elif sentence.asks(f"{wholly(upper)}|{every_capital}") or sentence.forbids(rf"\b(?<!all[- ]){lower}"):
        yield Rule("WRITE EVERY WORD IN CAPITAL LETTERS.", lambda text: text == text.upper())


_POSTSCRIPT = r"post[- ]?script\b|p\. ?(?:p\. ?)?s\b"


def _forms(sentence: Sentence) -> Iterator[Rule]:
    """Rules for the shape of the whole reply."""
    as_json = r"\b(?:in|as|into|use|using|be|only|valid|return|output)(?: an?| one| single| valid| the)* json\b"
    if sentence.asks(as_json) and sentence.has(rf"\b(?:{_REPLY}|format|respond|return|wrap)"):
        yield Rule("Reply with valid JSON and nothing else.", _is_json)
    if (
        sentence.asks(r"\b(?:quotation marks?|double quot\w+|(?:in|with) quotes)")
        and sentence.has(rf"\b(?:{_REPLY}|it)\b")
        and sentence.has(r"\b(?:wrap|enclos|surround|put|around|inside|within|be in)")
        and not sentence.has(r"\b(?:each|any)\b")
    ):
        yield Rule('Put the whole reply in double quotation marks: begin with " and end with ".', _is_quoted)
    if sentence.asks(r"\btitle") and ("<<" in sentence.text or sentence.has(r"double ang(?:le|ular|led) bracket")):
        demand = "Begin with a title that is wrapped in << and >>."
        yield Rule(demand, lambda text: bool(re.search(r"<<[^<>\n]*\w[^<>\n]{0,200}>>", text)))
    if sentence.asks(rf"\b(?:{_POSTSCRIPT})") and sentence.has(r"\b(?:add|includ|end|with|contain|ha[sv]|put)"):
        mark = "P.P.S" if "P.P.S" in sentence.text.upper() else "P.S."
        yield Rule(f'End with a postscript that starts with "{mark}".', lambda text: mark in text.upper())


def _is_json(text: str) -> bool:
    fenced = re.fullmatch(r"```\w*\n(.*)```", text, re.DOTALL)
    try:
        return isinstance(json.loads(fenced[1] if fenced else text), dict | list)
    except (ValueError, RecursionError):
        return False


def _is_quoted(text: str) -> bool:
    return len(text) > 2 and text[0] in '"“' and text[-1] in '"”'


def read_rules(instruction: str) -> list[Rule]:
    """The rules that the instruction states, each once."""
    readers = (_lengths, _words, _edges, _letters, _forms)
    rules = (rule for sentence in sentences_of(instruction) for reader in readers for rule in reader(sentence))
    return list(dict.fromkeys(islice(rules, _MAX_RULES)))


def broken_by(text: str, rules: list[Rule]) -> list[Rule]:
    return [rule for rule in rules if not rule.holds(text)]
