"""Find what is asked: between which nodes, and how many paths. vocabulary.py has the key to the patterns."""

import re

from headrace.routing.graphs.problem import MAX_PATHS, Node, NotUnderstood, check_limit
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


class Asked:
    """The question. It is read before the edges, since "from A to B" could also be one of them."""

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
        """The source and the target. Call it once the edges are taken."""
        if len(self._ends) < 2:
            self._read(_LEFT_OVER)
        if len(self._ends) < 2:
            raise NotUnderstood("found no start and end; ask for the shortest path from one node to another")
        return self._ends["source"], self._ends["target"]
