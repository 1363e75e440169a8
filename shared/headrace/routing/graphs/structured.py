"""Read the JSON in which a program can send a graph problem."""

from decimal import Decimal
from typing import Annotated

from msgspec import DecodeError, Meta, Struct, json

from headrace.routing.graphs.problem import MAX_DIGITS, MAX_EDGES, MAX_PATHS, MAX_VIA, Goal, GraphProblem, NotUnderstood

_Name = Annotated[str, Meta(min_length=1, max_length=99)]
_Node = Annotated[int, Meta(gt=-(10**MAX_DIGITS), lt=10**MAX_DIGITS)] | _Name


class _Edge(Struct, array_like=True, forbid_unknown_fields=True):
    tail: _Node
    head: _Node
    weight: Decimal | None = None


class _Problem(Struct, forbid_unknown_fields=True):
    edges: Annotated[list[_Edge], Meta(max_length=MAX_EDGES)]
    source: _Node
    target: _Node
    k: Annotated[int, Meta(ge=1, le=MAX_PATHS)] = 1
    directed: bool = False
    goal: Goal = "shortest"
    nodes: frozenset[_Node] = frozenset()
    avoid: frozenset[_Node] = frozenset()
    avoid_edges: frozenset[tuple[_Node, _Node]] = frozenset()
    via: _Node | Annotated[list[_Node], Meta(max_length=MAX_VIA)] = []
    max_hops: Annotated[int, Meta(ge=0)] | None = None


def read_structured(text: str) -> GraphProblem:
    try:
        sent = json.decode(text, type=_Problem)
    except (DecodeError, UnicodeError, RecursionError) as error:
        raise NotUnderstood(f"the JSON is not a graph problem: {str(error)[:200]}") from None
    weighted = any(edge.weight is not None for edge in sent.edges)
    for at, amount in enumerate(edge.weight for edge in sent.edges if weighted):
        is_number = amount is not None and amount.is_finite() and abs(amount.adjusted()) < MAX_DIGITS
        if not is_number or len(f"{amount:f}".strip("-").replace(".", "")) > MAX_DIGITS:
            raise NotUnderstood(f"`$.edges[{at}]` needs a weight of at most {MAX_DIGITS} digits")
    if sent.k > 1 and sent.goal != "shortest":
        raise NotUnderstood(f"`k` cannot be given with the goal {sent.goal!r}")
    edges = tuple((edge.tail, edge.head, 1 if edge.weight is None else edge.weight) for edge in sent.edges)
    via = frozenset(sent.via if isinstance(sent.via, list) else [sent.via])
    known = sent.nodes.union(*(edge[:2] for edge in edges))
    named = {"source": {sent.source}, "target": {sent.target}, "avoid": sent.avoid, "via": via}
    for name, nodes in (named | {"avoid_edges": frozenset().union(*sent.avoid_edges)}).items():
        if strangers := nodes - known:
            raise NotUnderstood(f"`{name}` names {min(map(repr, strangers))}, which is in neither `edges` nor `nodes`")
    return GraphProblem(
        edges, sent.directed, sent.source, sent.target, sent.k, "json", weighted,
        goal=sent.goal, avoid=sent.avoid, avoid_edges=sent.avoid_edges, via=via, max_hops=sent.max_hops,
    )  # fmt: skip
