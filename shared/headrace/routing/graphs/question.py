"""Finds what is asked: the two ends, how many paths, and the answer's form. vocabulary.py explains the patterns."""

import re

from headrace.routing.graphs.problem import MAX_PATHS, AnswerForm, Node, NotUnderstood, check_limit, excerpt
from headrace.routing.graphs.tokens import Tokens

_SOURCE, _TARGET = "(?P<source>[NW])", "(?P<target>[NW])"
_FROM_TO = rf"(?:fS?|Sf?){_SOURCE},?&?h?(?:tT?|T){_TARGET}"
_PAIRS = (_FROM_TO, rf"[bc]{_SOURCE}[&t]{_TARGET}", rf"[tT]{_TARGET}S?f{_SOURCE}")
_FILLER = r"[hwpgtGDU1Oe&,:()\-]{0,12}?"
_ASKED = [
    *(re.compile(rf"s{_FILLER}(?P<taken>{pair})") for pair in _PAIRS),
    re.compile(rf"s[wp]{{1,2}}h?[:(]?(?P<taken>{_SOURCE}[t>\-]{_TARGET})(?=\)?(?:[./hJ]|$))"),
    re.compile(rf"s(?P<taken>{_SOURCE}[t>\-]{_TARGET})p"),
    *(re.compile(rf"(?<!Nu)(?<!Nt)(?<!Nut)[pg](?P<taken>{pair})(?!,?[(:w]{{0,3}}N)") for pair in _PAIRS),
]
_LABELLED = [
    re.compile(rf"(?P<taken>So?[:f]?{_SOURCE})(?![><=\-N(])"),
    re.compile(rf"(?P<taken>To?:?{_TARGET})(?![><=\-N(])"),
    re.compile(rf"(?<![^/.,])(?P<taken>f:{_SOURCE}[/.,]*+t:{_TARGET})"),
]
_LEFT_OVER = [
    *(re.compile(rf"(?P<taken>{pair})") for pair in _PAIRS),
    re.compile(rf"(?P<taken>f{_SOURCE})"),
    re.compile(rf"(?P<taken>t{_TARGET})"),
]
_COUNT = re.compile(r"KN|(?<![NW><=\-t:])N(?=-?h{0,2}s|ps)|(?<=s)N(?=p)")
_PLURAL = re.compile(r"s[hw]{0,2}p")
# A superlative of something other than a path: "the minimum cost network", "the smallest edge weight on...".
_OTHER_QUESTION = re.compile(r"sw?G|sw?e(?!w?[pfb])|swtc")

_DEFAULT_KEYS = ("paths", "weights")
_JSON = re.compile(r"\bjson\b", re.IGNORECASE)
_ANSWERING = re.compile(r"\b(?:answer|return|output|respond|reply|result|response|shortest|cheapest)", re.IGNORECASE)
_DESCRIBING = re.compile(r"\b(?:graph|edges?|network|adjacency|input|data)\b", re.IGNORECASE)
_PATH_KEY = r"(?:shortest_)?(?:path|route)s?"
_WEIGHT_KEY = r"(?:total_)?(?:weight|cost|distance|length|time)s?"
_TEMPLATE = re.compile(
    rf"(?:(?:for example|e\.g\.|such as)[,:]? ?)?\{{\s*+[\"']?{_PATH_KEY}\b"
    rf"(?:[^{{}}]|\{{[^{{}}]{{0,200}}+\}}){{0,300}}+\}}"
)
_KEY = re.compile(r"\b(\w++)[\"']?\s*+:")
_NAMED_KEYS = re.compile(rf"(?:keys|fields):? [\"']?({_PATH_KEY})[\"']?(?:,| and) [\"']?({_WEIGHT_KEY})\b[\"']?")
_LAYOUT = re.compile(rf"(?:(?:paths|routes) (?=\w+[he] ))?{_PATH_KEY} {_WEIGHT_KEY}")


class Asked:
    """Reads the question. That comes before the edges, since "from A to B" could also be one of them."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._ends: dict[str, Node] = {}
        if other := _OTHER_QUESTION.search(tokens.shape):
            raise tokens.not_understood(other.end() - 1)
        if "s" not in tokens.shape:
            raise NotUnderstood("the prompt does not ask for a shortest path")
        self.positions = self._read(_ASKED)
        self._read(_LABELLED)
        self.count = self._count()

    def _read(self, patterns: list[re.Pattern[str]]) -> list[int]:
        positions = []
        for pattern in patterns:
            spans = []
            for found in pattern.finditer(self._tokens.shape):
                for role in pattern.groupindex.keys() - {"taken"}:
                    node = self._tokens.node(found.start(role))
                    if self._ends.setdefault(role, node) != node:
                        raise NotUnderstood(f"the prompt names more than one start or end, among them {node!r}")
                spans.append(found.span("taken"))
            if spans:
                self._tokens.take(spans)
                positions += [start for start, _ in spans]
        return positions

    def _count(self) -> int:
        tokens = self._tokens
        matches = list(_COUNT.finditer(tokens.shape))
        counts = sorted({tokens.whole_number(found.end() - 1) for found in matches})
        tokens.take([found.span() for found in matches])
        if len(counts) > 1:
            raise NotUnderstood(f"the prompt asks for both {counts[0]} and {counts[1]} paths")
        if not counts:
            if any(tokens.words[found.end() - 1].lower().endswith("s") for found in _PLURAL.finditer(tokens.shape)):
                raise NotUnderstood("the prompt asks for shortest paths without saying how many")
            return 1
        if counts[0] == 0:
            raise NotUnderstood("the prompt asks for 0 paths")
        check_limit("paths to find", counts[0], MAX_PATHS)
        return counts[0]

    def ends(self) -> tuple[Node, Node]:
        """Return the source and the target. Call it once the edges are taken."""
        if len(self._ends) < 2:
            self._read(_LEFT_OVER)
        if len(self._ends) < 2:
            raise NotUnderstood("found no start and end; ask for the shortest path from one node to another")
        return self._ends["source"], self._ends["target"]


def _asks_for_json(text: str) -> bool:
    """Whether the answer is wanted in JSON, as opposed to the graph being written in it."""
    for found in _JSON.finditer(text):
        before = re.split(r"[.?!\n]", text[max(0, found.start() - 120) : found.start()])[-1]
        after = re.split(r"[.?!\n:]", text[found.end() : found.end() + 20])[0]
        introduces_data = text[found.end() : found.end() + 12].lstrip(":) \n").startswith(("{", "["))
        if _DESCRIBING.search(after) or (_DESCRIBING.search(before[-30:]) and introduces_data):
            continue
        if _ANSWERING.search(before) or not (_DESCRIBING.search(before) or introduces_data):
            return True
    return False


def answer_form(text: str) -> tuple[AnswerForm, tuple[str, ...], str]:
    """Return the form of the answer, its JSON keys, and the text without the template that gave them."""
    if "submit_paths" in text:
        return "call", _DEFAULT_KEYS, text
    if found := _TEMPLATE.search(text):
        keys = tuple(dict.fromkeys(_KEY.findall(found[0])))
    elif not _asks_for_json(text):
        return "sentence", _DEFAULT_KEYS, text
    elif found := _NAMED_KEYS.search(text):
        keys = found.groups()
    else:
        return "json", _DEFAULT_KEYS, text
    if not _LAYOUT.fullmatch(" ".join(keys)):
        raise NotUnderstood(f"cannot fill in the answer template {excerpt(found[0])}")
    return "json", keys, text[: found.start()] + text[found.end() :]
