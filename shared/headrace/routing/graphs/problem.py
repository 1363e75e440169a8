"""What reading a graph prompt yields, and the limits on it."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

Node = int | str
Weight = int | Decimal
Edge = tuple[Node, Node, Weight]
AnswerForm = Literal["call", "json", "sentence"]

MAX_CHARACTERS = 1_000_000
#: Text outside bulk edge lines may be read token by token, which is a hundred times slower.
MAX_FREE_FORM_CHARACTERS = 100_000
MAX_EDGES = 20_000
MAX_PATHS = 100
MAX_DIGITS = 18


class NotUnderstood(ValueError):
    """The prompt is not a shortest-path question that can be read with certainty."""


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
    #: The prompt left the direction open, so `directed` follows the convention of its notation.
    direction_assumed: bool = False
    #: (paths, weights), (path, weight) or (paths, path, weight), as the prompt spells them.
    json_keys: tuple[str, ...] = ("paths", "weights")


def excerpt(text: str) -> str:
    """Quote a part of a prompt, short enough for an error message."""
    words = " ".join(text[:200].split())
    return repr(words if len(words) <= 80 else words[:77] + "...")


def check_limit(what: str, actual: int, limit: int) -> None:
    if actual > limit:
        raise NotUnderstood(f"the prompt has {actual:,} {what}, and the limit is {limit:,}")
