"""Read a whole prompt. Every token must be an edge, the question, a declaration or a word known to be harmless."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from headrace.routing.graphs import nodes, phrases, tables
from headrace.routing.graphs.edges import EdgeFinder, Sense, Written, settle, stated_direction
from headrace.routing.graphs.problem import (
    MAX_CHARACTERS,
    MAX_EDGES,
    MAX_FREE_FORM_CHARACTERS,
    Edge,
    GraphProblem,
    Node,
    NotUnderstood,
    check_limit,
)
from headrace.routing.graphs.question import Asked, answer_form
from headrace.routing.graphs.repeats import STAND_INS, find_repeats
from headrace.routing.graphs.tokens import Tokens
from headrace.routing.graphs.vocabulary import UNITS

_CUES = ("shortest", "cheapest", "fastest", "quickest", "lightest", "fewest", "how far", "the distance")
_WEAK_CUES = ("minim", "least", "lowest", "smallest", "optimal", "best", "min-", "most efficient")
_SUBJECTS = ("path", "route", " way ", "cost", "distance", "weight", " time ", "number of")
# Generated prompts are mostly lines of this kind, which are read in bulk rather than token by token.
_BULK = re.compile(r"\n((?:[0-9]{1,9}+ -> [0-9]{1,9}+, weight: [0-9]{1,15}+\n)++)")
_UNEXPLAINED = re.compile(r"[NWx><=K]")
_REMEMBERED_CHARACTERS = 1_000


@dataclass(frozen=True, slots=True)
class _Wording:
    """All that a prompt says apart from its bulk edges."""

    problem: GraphProblem
    declared: nodes.Declared
    named: frozenset[Node]
    edges_written: int


def read_graph(prompt: str) -> GraphProblem:
    """The problem that `prompt` sets. Raises NotUnderstood, naming the part, rather than guess."""
    check_limit("characters", len(prompt), MAX_CHARACTERS)
    if not _may_ask(prompt.lower()):
        raise NotUnderstood("the prompt does not ask for a shortest path")
    text, numbers = prompt, []
    if bulk := _BULK.search(prompt):
        text = f"{prompt[: bulk.start()]}\n§\n{prompt[bulk.end() :]}"
        numbers = list(map(int, bulk[1].replace(" ->", "").replace(", weight:", "").split()))
    check_limit("characters outside lines like '0 -> 1, weight: 5'", len(text), MAX_FREE_FORM_CHARACTERS)
    tails, heads = numbers[::3], numbers[1::3]
    wording = _recall(text, bulk=True) if bulk else _read_repeats(text) or _read_wording(text)
    edges = len(tails) + wording.edges_written
    check_limit("edges", edges, MAX_EDGES)
    named: set[Node] = {*wording.named, *tails, *heads}
    nodes.check_declared(wording.declared, named, edges)
    problem = wording.problem
    return replace(
        problem,
        edges=(*zip(tails, heads, numbers[2::3], strict=True), *problem.edges),
        source=nodes.resolve(problem.source, named, wording.declared),
        target=nodes.resolve(problem.target, named, wording.declared),
    )


def _may_ask(lower: str) -> bool:
    contains = lower.__contains__
    return any(map(contains, _CUES)) or (any(map(contains, _WEAK_CUES)) and any(map(contains, _SUBJECTS)))


def _read_repeats(text: str) -> _Wording | None:
    """Read a run of like edges in bulk. In any doubt it returns None, and the caller reads token by token."""
    with suppress(NotUnderstood):
        if repeats := find_repeats(text):
            short = _recall(repeats.text, shortened=True)
            if restored := repeats.restore(short.problem.edges):
                edges, more = restored
                named = (short.named - STAND_INS).union(*list(zip(*edges, strict=True))[:2])
                return _Wording(
                    replace(short.problem, edges=tuple(edges)), short.declared, named, short.edges_written + more
                )
    return None


def _recall(text: str, bulk: bool = False, shortened: bool = False) -> _Wording:
    """Read the wording, through a cache if the text is short."""
    return (_remembered if len(text) <= _REMEMBERED_CHARACTERS else _read_wording)(text, bulk, shortened)


def _read_wording(text: str, bulk: bool = False, shortened: bool = False) -> _Wording:
    form, json_keys, text = answer_form(phrases.plain(text))
    tokens = Tokens(phrases.simplify(tables.flatten(text)))
    asked = Asked(tokens)
    declared = nodes.declarations(tokens)
    found = EdgeFinder(tokens)
    if not (found.edges or bulk):
        raise NotUnderstood("found no edges; write them as, for example, A -> B: 3")
    source, target = asked.ends()
    _check_accounted_for(tokens, found.spans, asked.positions)
    if shortened and (len(set(tokens.nouns.values())) > 1 or str in map(type, (*found.nodes(), source, target))):
        raise NotUnderstood("names can be checked only against all the edges")
    nodes.check_names([*found.nodes(), source, target] if source in set(found.nodes()) else list(found.nodes()))
    weighted = _weighted(tokens, found.edges, bulk)
    senses: set[Sense] = {edge.sense for edge in found.edges} | ({"oneway"} if bulk else set())
    if senses == {"pair"} and phrases.ORDERED_LEGEND.search(text):
        senses = {"ordered"}
    stated = stated_direction(tokens, found.spans, MAX_EDGES if shortened else len(found.edges))
    directed, assumed = settle(stated, senses)
    edges: list[Edge] = []
    for edge in found.edges:
        weight = 1 if edge.weight is None else edge.weight
        edges.append((edge.tail, edge.head, weight))
        if directed and edge.sense == "twoway":
            edges.append((edge.head, edge.tail, weight))
    problem = GraphProblem(tuple(edges), directed, source, target, asked.count, form, weighted, assumed, json_keys)
    return _Wording(problem, declared, frozenset((*found.nodes(), *found.owners)), len(found.edges))


# Generated prompts repeat their wording around different edges.
_remembered = lru_cache(maxsize=512)(_read_wording)


def _check_accounted_for(tokens: Tokens, edges: list[tuple[int, int]], questions: list[int]) -> None:
    if (at := tokens.shape.find("x")) >= 0:
        raise tokens.not_understood(at)
    if stray := _UNEXPLAINED.search(tokens.shape):
        raise tokens.not_understood(stray.start())
    # An edge on the far side of the question is an example or a condition.
    starts = [start for start, _ in edges] + ([tokens.shape.index("§")] if "§" in tokens.shape else [])
    first, last = min(starts), max(starts)
    if any(first < question < last for question in questions):
        raise tokens.not_understood(last)
    units = {UNITS[word.lower()] for kind, word in zip(tokens.kinds, tokens.words, strict=True) if kind == "u"}
    if len(units) > 1:
        raise NotUnderstood(f"the prompt mixes units: {', '.join(sorted(units))}")


def _weighted(tokens: Tokens, edges: list[Written], bulk: bool) -> bool:
    bare = [edge for edge in edges if edge.weight is None]
    if bare and (bulk or len(bare) < len(edges) or "weighted" in map(str.lower, tokens.words)):
        raise NotUnderstood(f"found no weight for the edge from {bare[0].tail!r} to {bare[0].head!r}")
    # Without weights, little tells an edge from other words, so one that is written differently is suspect.
    if odd := next((edge for edge in bare if edge.style != bare[0].style), None):
        raise NotUnderstood(f"cannot tell whether {odd.tail!r} to {odd.head!r} is an edge")
    if not bare and "1" in tokens.kinds:
        raise NotUnderstood("the prompt counts edges or calls the graph unweighted, but its edges have weights")
    doubtful = next((edge for edge in edges if edge.doubtful), None)
    if doubtful and "w" not in tokens.kinds and "weighted" not in map(str.lower, tokens.words):
        raise NotUnderstood(f"cannot tell whether {doubtful.weight} is a weight or a neighbour of {doubtful.tail!r}")
    rows = [(edge.tail, edge.head, edge.weight) for edge in edges[:4] if edge.style in ("tuple", "row")]
    if len(edges) == len(rows) == 3 and all(row[at] == 0 for at, row in enumerate(rows)):
        raise NotUnderstood("cannot tell whether the three rows are edges or an adjacency matrix")
    return not bare
