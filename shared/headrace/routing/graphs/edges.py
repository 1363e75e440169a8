"""Finds the edges in a text's shape, and whether they are directed. vocabulary.py has the key to the patterns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from headrace.routing.graphs.problem import Node, NotUnderstood, Weight
from headrace.routing.graphs.tokens import Tokens

#: What a notation says of direction. "ordered" and "pair" say nothing for certain; "hyphen" leans to two-way.
Sense = Literal["oneway", "twoway", "hyphen", "ordered", "pair"]


@dataclass(frozen=True, slots=True)
class Written:
    """An edge as the prompt wrote it."""

    tail: Node
    head: Node
    weight: Weight | None
    sense: Sense
    style: str
    #: As in "0 -> 1, 2", where the weight could be a second neighbour.
    doubtful: bool = False


_TAIL, _HEAD, _AMOUNT = "(?P<tail>[NW])", "(?P<head>[NW])", "(?P<weight>N)u?"
_NO_EDGE_NEXT = r"(?![><=\-tc]|:[(\[NW])"
_WEIGHT = (
    rf"(?:[,:]?e?w{{0,2}}[(\[]w{{0,2}}:?(?P<inner>N)u?[)\]]"
    rf"|(?:[,:]?(?:[&h]?h?e?w{{1,2}}:?|e)?|(?<=W)-|(?<=W)>(?=Nu))(?P<weight>N){_NO_EDGE_NEXT}u?(?:w(?!:?N))?)"
)
_SENSES: dict[str, Sense] = {">": "oneway", "<": "oneway", "=": "twoway", "-": "hyphen"}

# Tried in this order at each token. A style without a sense takes it from its link.
_STYLES: list[tuple[str, Sense | None, str]] = [
    ("arrow", None, rf"{_TAIL}[-=][(\[]?{_AMOUNT}[)\]]?(?P<link>>)(?=(?P<head>[NW]))"),
    ("arrow", None, rf"(?P<tail>W)[-=][(\[]?{_AMOUNT}[)\]]?(?P<link>[-=])(?=(?P<head>W))"),
    ("arrow", None, rf"\({_TAIL}(?P<link>[><=-]){_HEAD}\){_WEIGHT}"),
    ("arrow", None, rf"{_TAIL}(?P<link>[><=-]){_HEAD}{_WEIGHT}"),
    ("arrow", None, rf"{_TAIL}(?P<link>[><=-])(?=(?P<head>[NW]))"),
    ("tuple", "pair", rf"[(\[]/?{_TAIL},/?{_HEAD},/?\[?(?:[wW]:|w)?{_AMOUNT}/?[)\]]"),
    ("tuple", "pair", rf"[(\[]{_TAIL},{_HEAD}[)\]](?:(?!,N){_WEIGHT})?"),
    ("prose", "twoway", rf"b{_TAIL}&{_HEAD}{_WEIGHT}"),
    ("prose", "twoway", rf"(?:ec?b|c){_TAIL}&{_HEAD}{_WEIGHT}?"),
    ("prose", "twoway", rf"{_TAIL}&{_HEAD}c{_WEIGHT}?"),
    ("prose", "twoway", rf"{_TAIL}&{_HEAD}{_AMOUNT}w"),
    ("prose", "twoway", rf"{_TAIL}{_AMOUNT}w?f{_HEAD}"),
    ("prose", "twoway", rf"(?P<weight>N)-?ue(?:c?b|c){_TAIL}[&t]{_HEAD}"),
    ("prose", "twoway", rf"ew{_AMOUNT}(?:c?b|c){_TAIL}&{_HEAD}"),
    ("prose", "ordered", rf"(?:ew|w|(?=N-?u))(?P<weight>N)-?u?e?c?(?:tg)?f{_TAIL}t{_HEAD}(?!N)"),
    ("prose", "ordered", rf"(?:ec?)?f{_TAIL}t{_HEAD}{_WEIGHT}"),
    ("prose", "ordered", rf"(?:ec?|c)f{_TAIL}t{_HEAD}"),
    ("prose", "ordered", rf"{_TAIL}[DU]?et{_HEAD}{_WEIGHT}?"),
    ("prose", "pair", rf"(?<!f){_TAIL}t{_HEAD}{_WEIGHT}?"),
    ("row", "pair", rf"(?<![^/.:,]){_TAIL},?{_HEAD}[,:]?w?:?{_AMOUNT}(?=,?(?:[/.]|$)|,W)"),
    ("row", "pair", rf"(?<![^/]),?{_TAIL},?{_HEAD},?(?=/|$)"),
]
_PATTERNS = [(style, sense, re.compile(pattern)) for style, sense, pattern in _STYLES]
_START = re.compile(r"[NW(\[bcefw]")

# A node and then its neighbours: "A: B (3), C (4)", {"A": {"B": 3}}, "A -> [B, C]", "A connects to B and C".
_OWNER = re.compile(
    rf"(?P<from>f)?{_TAIL}(?(from),?h{{0,2}}[ge]t|(?:(?P<colon>:)|(?P<arrow>>)(?=[(\[])|(?P<verb>c[t:]?)))"
    rf"(?P<open>\[/*+)?"
)
_NEIGHBOURS = [
    re.compile(rf"[(\[]{_HEAD},w?:?{_AMOUNT}[)\]]"),
    re.compile(rf"{_HEAD}:\[[wW]:{_AMOUNT}\]"),
    re.compile(rf"{_HEAD}(?!,N){_WEIGHT}"),
    re.compile(rf"{_HEAD}(?![><=\-tc:NW])"),
]
_COMMA = re.compile(r",?&?t?")
_COMMA_OR_LINE = re.compile(r",?/*+")
_AND_TO = re.compile(r"(?:,&?|&)(?:t|(?=[NW][(w]))")
_MORE_PROSE = re.compile(rf"(?:,&?|&)(?:f{_TAIL}t|b(?P<other>[NW])&){_HEAD}(?![Nw(:])")

_MENTION = re.compile("[DU]")
_BESIDE_AN_EDGE = re.compile(r"_,?\(?[DU](?![eGh])|[DU]_")


class EdgeFinder:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._shape = tokens.shape
        self.edges: list[Written] = []
        self.spans: list[tuple[int, int]] = []
        #: Nodes that head an adjacency list, which may be empty.
        self.owners: list[Node] = []
        at = 0
        while start := _START.search(self._shape, at):
            at = start.start()
            end = self._adjacency(at) or self._edge(at)
            if end:
                self.spans.append((at, end))
            at = end or at + 1
        tokens.take(self.spans)

    def _add(self, tail: Node, found: re.Match[str], sense: Sense, style: str) -> None:
        groups = found.groupdict()
        at = next((found.start(name) for name in ("weight", "inner") if groups.get(name)), None)
        head = self._tokens.node(found.start("head"))
        if groups.get("link") == "<":
            tail, head = head, tail
        doubtful = at is not None and (style, self._shape[at - 2 : at]) in (("arrow", "N,"), ("adjacency", ":N"))
        self.edges.append(Written(tail, head, None if at is None else self._tokens.number(at), sense, style, doubtful))

    def _edge(self, at: int) -> int | None:
        for style, fixed, pattern in _PATTERNS:
            if not (found := pattern.match(self._shape, at)):
                continue
            sense = fixed or _SENSES[found["link"]]
            tail, end = self._tokens.node(found.start("tail")), found.end()
            self._add(tail, found, sense, style)
            if end == found.start("head"):
                # In a chain, this edge's head is the next one's tail.
                if self._shape[end + 1 : end + 2] in _SENSES:
                    if self._shape[at : end + 3] == "N-N-N":
                        raise self._tokens.not_understood(end + 2)
                    return end
                end += 1
            if style == "arrow" and sense == "oneway" and found["link"] == ">":
                return self._more_neighbours(tail, end, sense, style, _COMMA)
            if style == "prose" and "et" in found[0][:4]:  # "A has edges to B (3) and to C (4)"
                return self._more_neighbours(tail, end, sense, style, _AND_TO)
            while style == "prose" and (more := _MORE_PROSE.match(self._shape, end)):
                self._add(self._tokens.node(max(more.start("tail"), more.start("other"))), more, sense, style)
                end = more.end()
            return end
        return None

    def _neighbour(self, at: int) -> re.Match[str] | None:
        return next((found for pattern in _NEIGHBOURS if (found := pattern.match(self._shape, at))), None)

    def _more_neighbours(self, tail: Node, end: int, sense: Sense, style: str, comma: re.Pattern[str]) -> int:
        while (gap := comma.match(self._shape, end)) and (found := self._neighbour(gap.end())):
            if not gap[0] and found[0][0] not in "([" and self._shape[end - 1] != ")":
                break
            self._add(tail, found, sense, style)
            end = found.end()
        return end

    def _adjacency(self, at: int) -> int | None:
        if not (owner := _OWNER.match(self._shape, at)):
            return None
        tail, end = self._tokens.node(owner.start("tail")), owner.end()
        sense: Sense = "oneway" if owner["arrow"] else "ordered"
        if owner["verb"] and not self._tokens.words[at + 1].lower().startswith(("lead", "go", "run", "point")):
            sense = "pair"
        style = "prose" if owner["verb"] or owner["from"] else "adjacency"
        if first := self._neighbour(end):
            self._add(tail, first, sense, style)
            end = self._more_neighbours(tail, first.end(), sense, style, _COMMA_OR_LINE if owner["open"] else _COMMA)
        elif not (owner["open"] and self._shape.startswith("]", end)) and not self._ends_a_list(owner):
            return None
        self.owners.append(tail)
        return end

    def _ends_a_list(self, owner: re.Match[str]) -> bool:
        """Whether this is a bare "D:" below other nodes' neighbours."""
        return bool(self.owners and owner["colon"]) and self._shape[owner.end() : owner.end() + 1] in ("/", ".", "")

    def nodes(self) -> Iterator[Node]:
        for edge in self.edges:
            yield edge.tail
            yield edge.head


def stated_direction(tokens: Tokens, spans: list[tuple[int, int]], edges: int) -> bool | None:
    """True or False where the prompt calls the whole graph directed or undirected."""
    mentions = [found.start() for found in _MENTION.finditer(tokens.kinds)]
    if not mentions:
        return None
    if len({tokens.kinds[at] for at in mentions}) > 1:
        raise NotUnderstood("the prompt speaks of both one-way and two-way edges; write them as A -> B and A <-> B")
    if spans and len(mentions) < edges and not any(_is_general(tokens, at, spans) for at in mentions):
        raise NotUnderstood(f"{tokens.words[mentions[0]]!r} is said of some edges only; use A -> B and A <-> B")
    return tokens.kinds[mentions[0]] == "D"


def _is_general(tokens: Tokens, at: int, spans: list[tuple[int, int]]) -> bool:
    if spans[0][0] < at < spans[-1][1]:
        return False
    if tokens.words[at].lower().endswith("directed") and tokens.kinds[at + 1 : at + 2] != "e":
        return True
    if tokens.kinds[at + 1 : at + 2] == "e" and tokens.words[at + 1].endswith("s"):
        return at < spans[0][0] or "_" not in tokens.shape[at : at + 4]
    return not _BESIDE_AN_EDGE.search(tokens.shape, max(0, at - 3), at + 2)


def settle(stated: bool | None, senses: set[Sense]) -> tuple[bool, bool]:
    """Return whether the graph is directed, and whether that is only assumed from its notation."""
    if "oneway" in senses:
        if stated is False:
            raise NotUnderstood("the graph is called undirected, but has one-way arrows; write its edges as A -- B")
        if stated is None and senses & {"hyphen", "pair"}:
            raise NotUnderstood("some edges have arrows and others no direction; write two-way edges as A <-> B")
        return True, False
    if stated and senses == {"twoway"}:
        raise NotUnderstood("the graph is called directed, but all its edges are two-way; write them as A -> B")
    if stated is not None:
        return stated, False
    if senses <= {"twoway", "hyphen"}:
        return False, False
    return senses == {"ordered"}, True
