"""Settle whether a graph is directed, from what its prompt says and how its edges are written."""

import re

from headrace.routing.graphs.edges import Sense
from headrace.routing.graphs.problem import NotUnderstood
from headrace.routing.graphs.tokens import Tokens

_MENTION = re.compile("[DU]")
_BESIDE_AN_EDGE = re.compile(r"_,?\(?[DU](?![eGh])|[DU]_")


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
    """Whether the graph is directed, and whether that is only the convention of its notation."""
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
