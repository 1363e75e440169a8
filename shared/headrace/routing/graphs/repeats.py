"""Read in bulk a run of edges that differ only in their numbers, however they are worded.

Three stand-ins take the run's place. What the reader makes of them, in the prompt's own words, holds for all of it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from headrace.routing.graphs.problem import Edge

_NUMBER = re.compile(r"((?<![\w.])(?:0|[1-9][0-9]{0,8}+)(?:\.[0-9]{1,6}+)?+(?!\.?\d))")
_KEPT = 3  # the first and the last have other neighbours than the rest
_SHORTEST = 5  # edges
_STAND_INS = tuple(range(73_901, 73_901 + 3 * _KEPT))
STAND_INS = frozenset(_STAND_INS)


@dataclass(frozen=True, slots=True)
class Repeats:
    text: str  # the prompt with the stand-ins
    columns: list[list[str]]  # each edge's first number, each one's second, and the weight's if there is one

    def restore(self, edges: Sequence[Edge]) -> tuple[list[Edge], int] | None:
        """The real edges, given those read from `text`, and how many more the prompt writes.

        None unless each stand-in was read as one edge, and all of them alike.
        """
        width = len(self.columns)
        places = [at for at, edge in enumerate(edges) if not STAND_INS.isdisjoint(edge)]
        found = edges[places[0] : places[-1] + 1] if places else ()
        first = found[: len(found) // _KEPT]  # a two-way edge of a directed graph is there twice
        forms = [[_STAND_INS.index(n) if n in _STAND_INS[:width] else -1 for n in edge[:width]] for edge in first]
        if not forms or any(sorted(form) != list(range(width)) for form in forms):
            return None
        stand_ins = [[str(number) for number in _STAND_INS[at : width * _KEPT : width]] for at in range(width)]
        if any("." in "".join(self.columns[at]) for at in forms[0][:2]) or list(found) != _edges(stand_ins, forms):
            return None
        real = _edges(self.columns, forms)
        return [*edges[: places[0]], *real, *edges[places[-1] + 1 :]], len(self.columns[0]) - _KEPT


def find_repeats(text: str) -> Repeats | None:
    """Find the longest run of like edges with three numbers each or, failing that, with two."""
    parts = _NUMBER.split(text)
    gaps, numbers = parts[2:-1:2], parts[1::2]  # each gap follows the number of its index
    if len(numbers) < 2 * _SHORTEST or "7390" in text:
        return None
    for width in (3, 2):
        alike = bytes(map(str.__eq__, gaps, gaps[width:]))
        run = max(alike.split(b"\0"), key=len)
        start, edges = alike.find(run), (len(run) + width + 1) // width
        if edges >= _SHORTEST:
            end = start + edges * width
            kept = parts[: 2 * (start + width * _KEPT)]
            kept[2 * start + 1 :: 2] = map(str, _STAND_INS[: width * _KEPT])
            return Repeats("".join(kept + parts[2 * end :]), [numbers[start + at : end : width] for at in range(width)])
    return None


def _edges(columns: list[list[str]], forms: list[list[int]]) -> list[Edge]:
    values = [[Decimal(word) if "." in word else int(word) for word in column] for column in columns]
    ones = [1] * len(values[0])
    ways = [zip(*[*(values[at] for at in form), ones][:3], strict=True) for form in forms]
    return [edge for same in zip(*ways, strict=True) for edge in same]
