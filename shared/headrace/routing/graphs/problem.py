"""A graph problem, and the limits on it."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

Node = int | str
Weight = int | Decimal
Edge = tuple[Node, Node, Weight]
AnswerForm = Literal["call", "json", "sentence"]
Goal = Literal["shortest", "all_shortest", "exists"]

MAX_CHARACTERS = 1_000_000
MAX_FREE_FORM_CHARACTERS = 100_000  # outside a run of edges that differ only in their numbers
MAX_EDGES = 20_000
MAX_PATHS = 100
MAX_VIA = 5
MAX_DIGITS = 18
STAND_IN = "7390518264"  # how the numbers begin that stand for a run of edges; see repeats.py
MAX_SET_ASIDE = 20  # sentences that a choice lists


class NotUnderstood(ValueError):
    """The prompt is not a question about paths that can be read with certainty."""


@dataclass(frozen=True, slots=True)
class GraphProblem:
    """The `count` shortest simple paths from `source` to `target`. Unweighted edges weigh 1."""

    edges: tuple[Edge, ...]
    directed: bool
    source: Node
    target: Node
    count: int = 1
    form: AnswerForm = "sentence"
    weighted: bool = True
    direction_assumed: bool = False  # the prompt left it open, so `directed` follows the convention of its notation
    json_keys: tuple[str, ...] = ("paths", "weights")  # or (path, weight) or (paths, path, weight), as spelt
    goal: Goal = "shortest"
    avoid: frozenset[Node] = frozenset()
    avoid_edges: frozenset[tuple[Node, Node]] = frozenset()
    via: frozenset[Node] = frozenset()  # in any order
    max_hops: int | None = None
    set_aside: tuple[str, ...] = ()  # the sentences that only frame the task


def excerpt(text: str) -> str:
    """Shorten a part of a prompt, to show it in an error or a choice."""
    words = " ".join(text[:200].split())
    return words if len(words) <= 80 else words[:77] + "..."


def check_limit(what: str, actual: int, limit: int) -> None:
    if actual > limit:
        raise NotUnderstood(f"the prompt has {actual:,} {what}, and the limit is {limit:,}")
