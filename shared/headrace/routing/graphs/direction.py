"""Decide whether the graph is directed, from what the prompt says and from how it writes the edges."""

from headrace.routing.graphs.edges import Sense
from headrace.routing.graphs.grammar import form
from headrace.routing.graphs.problem import NotUnderstood
from headrace.routing.graphs.sentences import Sentence


def stated_direction(sentences: list[Sentence]) -> bool | None:
    """True or False where the prompt calls the whole graph, or each of its edges, directed or undirected."""
    mentions = [(at, found) for at, it in enumerate(sentences) for found in form("(un)?directed").finditer(it.rest)]
    if len(said := {found[0] == "directed " for _, found in mentions}) > 1:
        raise NotUnderstood("the prompt speaks of both one-way and two-way edges; write them as A -> B and A <-> B")
    places = [at for at, sentence in enumerate(sentences) for _ in form("_").findall(sentence.rest)] or [0]
    for at, found in mentions[:2] + mentions[-2:] if len(mentions) < len(places) else ():
        before, after = found.string[: found.start()], found.string[found.start() :]
        among = (at > places[0] or "_ " in before) and (at < places[-1] or "_ " in after)
        if not among and form("OF_ALL_EDGES").search(before.rpartition("_ ")[2] + after.partition("_ ")[0]):
            return said.pop()
    if 0 < len(mentions) < len(places):
        raise NotUnderstood("a direction is given for some edges only; use A -> B and A <-> B")
    return said.pop() if said else None


def settle_direction(stated: bool | None, senses: set[Sense]) -> tuple[bool, bool]:
    """Return whether the graph is directed, and whether that is only assumed from its notation."""
    if "oneway" in senses and stated is False and len(senses) > 1:
        raise NotUnderstood("the graph is called undirected, but some edges have arrows; write them all as A -- B")
    if "oneway" in senses and stated is None and senses & {"hyphen", "pair"}:
        raise NotUnderstood("some edges have arrows and others no direction; write two-way edges as A <-> B")
    if stated and senses == {"twoway"}:
        raise NotUnderstood("the graph is called directed, but all its edges are two-way; write them as A -> B")
    if stated is not None:
        return stated, False
    if "oneway" in senses or senses <= {"twoway", "hyphen"}:
        return "oneway" in senses, False
    return senses == {"ordered"}, True
