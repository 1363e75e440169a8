"""Cut a text into tokens, and keep account of which of them have been understood."""

import re
from collections.abc import Iterator
from decimal import Decimal

from headrace.routing.graphs.problem import MAX_DIGITS, Node, NotUnderstood, Weight, check_limit, excerpt
from headrace.routing.graphs.vocabulary import KINDS, NUMBER_WORDS, UNITS

_CAPITALISED = r"(?:(?:St|Ft|Mt)\. )?[A-ZÀ-Þ][^\W\d_]++(?:'s)?(?!\w)"
_TOKEN = re.compile(
    r"""(?P<quoted>"\w[\w .'-]{0,39}"|(?<!\w)'\w[\w .-]{0,39}')"""
    r"|(?P<negative>(?<=[ (\[:=,])-\.?\d[\d.]*+(?![->]))"
    rf"|(?P<number>(?:\d++(?:\.\d++)?|(?<=[ (:=])\.\d++)(?:(?!\w)|(?=(?:{'|'.join(UNITS)})\b)))"
    rf"|(?P<words>{_CAPITALISED}(?: {_CAPITALISED}){{0,3}})"
    r"|(?P<word>\w++(?:'[a-z]{1,2}\b)?)"
    r"|(?P<mark><[-=]{1,4}>|[-=]{1,4}>|<-{1,4}|-{1,4}|\.{2,3}|[^ \"'€£])"
)
_MARKS = dict(zip(",|\t:=.?!;\n()[]{}-§&", ",,,::..../()[][]-§&", strict=True)) | {"..": "t", "...": "t"}
# Places where a known word, such as Home or Start, is the name of a node.
_NAMING = re.compile(
    r"\b(?:[Ff]rom|to|between|and) (?:the )?([A-Z][a-z]++)|\b([A-Za-z]++) ?<?-++>|-> ?([A-Za-z]++)"
    r"|\b([A-Z][a-z]++) ?-{1,2} ?[A-Z]|- ?([A-Z][a-z]++)"
)
_KEYS = frozenset(("edges", "links", "nodes", "vertices", "graph", "adjacency", "source", "target", "start", "end"))


def _mark(text: str) -> str:
    if text in _MARKS:
        return _MARKS[text]
    if len(text) == 1:
        return "x"
    if (text[0] == "<") == (text[-1] == ">"):
        return "="
    return "<" if text[0] == "<" else ">"


def _capitalised(text: str, names: set[str]) -> Iterator[tuple[str, str]]:
    """Split a run of capitalised words into known words, a name, or known words and then a name."""
    words = text.split(" ")
    while words:
        kinds = [KINDS.get(word.lower(), "N" if word.lower() in NUMBER_WORDS else "W") for word in words]
        starts_name = kinds[0] == "W" or (words[0] in names and kinds[0] in "hST")
        if kinds[0] == "o" and words[0] not in ("Node", "Vertex"):
            starts_name = "W" in kinds or (words[0] in names and len(words) > 1)
        if starts_name and all(kind in "WhoeST" for kind in kinds):
            yield "W", " ".join(words)
            return
        yield kinds[0], words.pop(0)


def _scan(text: str, names: set[str]) -> Iterator[tuple[str, str, int]]:
    for found in _TOKEN.finditer(text):
        group, word, at = found.lastgroup, found[0], found.start()
        if group == "mark":
            yield _mark(word), word, at
        elif group == "number":
            check_limit("digits in one number", len(word) - word.count("."), MAX_DIGITS)
            # In "1,000" the zeros are no number of their own.
            yield "x" if word[0] == "0" and word[1:2].isdigit() else "N", word, at
        elif group == "word":
            lower = word.lower()
            kind = KINDS.get(lower, "N" if lower in NUMBER_WORDS else "W")
            yield "W" if word in names and kind in "hST" else kind, word, at
        elif group == "words":
            yield from ((kind, part, at) for kind, part in _capitalised(word, names))
        elif group == "negative":
            raise NotUnderstood(f"negative weights are not supported, and the prompt has {excerpt(word)}")
        else:
            name = word[1:-1]
            if name in _KEYS and text.startswith(":", found.end()) and name not in names:
                yield KINDS[name], name, at
            elif name == "edge weight":  # A quoted legend, as phrases.py leaves it.
                yield "w", name, at
            elif any(KINDS.get(part.lower()) == "x" for part in name.split()):
                yield "x", name, at
            else:
                yield "N" if name.isdecimal() and len(name) <= MAX_DIGITS else "W", name, at


class Tokens:
    """The tokens of a text. `shape` holds one kind a token, and "_" for each that a pattern has taken."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.words: list[str] = []
        self._offsets: list[int] = []
        self.nouns: dict[str, str] = {}
        names = {found[found.lastindex or 0] for found in _NAMING.finditer(text)}
        names |= {key for key in ("start", "end", "source", "target") if text.count(f'"{key}"') > 1}
        scanned = [("/", "", 0), *_scan(text, names), ("/", "", len(text))]
        kinds: list[str] = []
        for before, (kind, word, at), after in zip(scanned, scanned[1:], scanned[2:], strict=False):
            meant = self._in_context(before, kind, word, after, names)
            if meant != "i":
                kinds.append(meant)
                self.words.append(word)
                self._offsets.append(at)
        self.kinds = self.shape = "".join(kinds)

    def _in_context(
        self, before: tuple[str, str, int], kind: str, word: str, after: tuple[str, str, int], names: set[str]
    ) -> str:
        if kind == "W":
            if before[0] == "N" and word in UNITS and after[0] in ",./)w&":
                return "u"
            if word == "w" and after[0] == ":" and before[0] in "(,[NW":
                return "w"
            if word in ("a", "A") and before[0] not in "><=-" and (word == "a" or before[0] not in "ftbo"):
                noun = after[0] in "heopsgGDUJ1ST" or (after[0] == "w" and not after[1].endswith("s"))
                return "i" if noun or after[1] == "direct" or after[1] == "shortest" else "W"
        elif kind == "o":
            if after[0] == "N" or (after[0] == "W" and (len(after[1]) <= 3 or word.lower() in ("node", "vertex"))):
                return self._title(word.lower(), after[1])
            if word in names and word.lower() not in ("node", "vertex"):
                return "W"
        elif kind == "O" and before[0] in "bcf":
            return "i"
        elif kind == "e" and word.lower() == "links" and before[0] in "WN" and after[0] in "tWN":
            return "c"
        return kind

    def _title(self, noun: str, name: str) -> str:
        """Drop the noun in "city 3", which is safe unless there is a "town 3" as well."""
        if noun not in ("node", "vertex") and self.nouns.setdefault(name, noun) != noun:
            raise NotUnderstood(f"cannot tell whether {noun} {name} and {self.nouns[name]} {name} are one node")
        return "i"

    def take(self, spans: list[tuple[int, int]]) -> None:
        kinds = list(self.shape)
        for start, end in spans:
            kinds[start:end] = "_" * (end - start)
        self.shape = "".join(kinds)

    def number(self, index: int) -> Weight:
        word = self.words[index].lower()
        if word in NUMBER_WORDS:
            return NUMBER_WORDS[word]
        return Decimal(word) if "." in word else int(word)

    def whole_number(self, index: int) -> int:
        number = self.number(index)
        if not isinstance(number, int):
            raise self.not_understood(index)
        return number

    def node(self, index: int) -> Node:
        return self.whole_number(index) if self.kinds[index] == "N" else self.words[index]

    def not_understood(self, index: int) -> NotUnderstood:
        at = self._offsets[index]
        start = max(at - 40, 0, *(self.text.rfind(mark, 0, at) + 1 for mark in ("\n", ". ", "? ")))
        around = self.text[start : at + 40].partition("\n")[0]
        return NotUnderstood(f"did not understand {excerpt(self.words[index])} in {excerpt(around)}")
