"""A short cut for long lists of edges that differ only in their numbers.

The list is cut down to three edges with stand-in numbers, and the short prompt is read as usual. If the stand-ins come
out as three like edges, the real numbers are put in their place without being read one by one.
"""

import re
from typing import NamedTuple

from headrace.routing.graphs.edges import Groups
from headrace.routing.graphs.problem import STAND_IN, Edge
from headrace.routing.graphs.sentences import weight

_NUMBER = re.compile(r"([0-9](?<![\w.].)(?:(?<!0)[0-9]{0,14}+)?+(?:\.[0-9]{1,3}+)?+(?!\.?\d))")
_KEPT = 3  # stand-in edges: a first, a middle and a last, since each has other text around it
_SHORTEST = 5  # edges, in a run that is worth cutting down
_STAND_INS = [f"{STAND_IN}{digit}" for digit in range(3 * _KEPT)]


class Repeats(NamedTuple):
    """Edges that differ only in their numbers. What is read from three stand-ins for them holds for them all."""

    text: str  # the prompt with the stand-ins
    columns: list[list[str]]  # each edge's first number, each one's second, and its third if it has one

    def restore(self, groups: Groups) -> Groups | None:
        """Put the real edges among those read from `text`. None unless the stand-ins were read as three like edges."""
        width = len(self.columns)
        stand_ins = [_STAND_INS[at : width * _KEPT : width] for at in range(width)]
        for template, edges in groups.items():
            for at, edge in enumerate(edges):
                if sorted(written := list(map(str, edge[:width]))) != _STAND_INS[:width]:
                    continue
                order = list(map(_STAND_INS.index, written))
                has_fractions = "." in "".join(self.columns[order[0]] + self.columns[order[1]])
                if has_fractions or edges[at : at + _KEPT] != _edges(stand_ins, order):
                    return None
                return groups | {template: [*edges[:at], *_edges(self.columns, order), *edges[at + _KEPT :]]}
        return None


def find_repeats(text: str) -> Repeats | None:
    """Find the longest run of like edges with three numbers each or, failing that, with two."""
    parts = _NUMBER.split(text)
    gaps, numbers = parts[2:-1:2], parts[1::2]  # each gap follows the number of its index
    if len(numbers) < 2 * _SHORTEST or STAND_IN in text:
        return None
    for width in (3, 2):
        alike = bytes(map(str.__eq__, gaps, gaps[width:]))
        run = max(alike.split(b"\0"), key=len)
        start, edges = alike.find(run), (len(run) + width + 1) // width
        if edges >= _SHORTEST:
            end = start + edges * width
            kept = parts[: 2 * (start + width * _KEPT)]
            kept[2 * start + 1 :: 2] = _STAND_INS[: width * _KEPT]
            return Repeats("".join(kept + parts[2 * end :]), [numbers[start + at : end : width] for at in range(width)])
    return None


def _edges(columns: list[list[str]], order: list[int]) -> list[Edge]:
    """Make edges of the columns. `order` says which hold the tails, the heads and, if any does, the weights."""
    values = [list(map(weight if "." in "".join(columns[at]) else int, columns[at])) for at in order]
    return list(zip(*[*values, [1] * len(values[0])][:3], strict=True))
