"""Solves a graph problem exactly."""

import heapq
from collections.abc import Container, Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import islice

import networkx as nx

from headrace.routing.graphs import GraphProblem, Node

#: Time is bounded in steps (about one edge looked at), so a problem is solved or refused alike on every worker.
MAX_STEPS = 4_000_000

_Path = tuple[int, ...]
#: A path's nodes, and its weight as exact decimal text.
Solution = tuple[list[Node], str]


class TooMuchWork(ValueError):
    """The problem is beyond the bounds of the solver."""


class _Search:
    """Simple paths in the order of (weight, path), by Lawler's partitioning.

    Each heap entry stands for all paths with one prefix, under a lower bound on their weight. A prefix sorts before
    its extensions, so ties come out in order without being listed, which nx.shortest_simple_paths cannot offer.
    """

    def __init__(self, arcs: dict[tuple[int, int], int], nodes: int, target: int) -> None:
        self._arcs = arcs
        self._target = target
        self._steps = 0
        self._heads: list[list[tuple[int, int]]] = [[] for _ in range(nodes)]
        for (tail, head), weight in arcs.items():
            self._heads[tail].append((head, weight))
        self._reversed: nx.DiGraph[int] = nx.DiGraph()
        self._reversed.add_node(target)
        self._reversed.add_edges_from([(head, tail) for tail, head in arcs])

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise TooMuchWork(f"the search passed its limit of {MAX_STEPS:,} steps; ask for fewer paths")

    def _distances(self, hidden: Container[int]) -> dict[int, int]:
        """How far each node is from the target, keeping off the hidden nodes."""
        self._spend(len(self._arcs))
        arcs = self._arcs
        found = nx.single_source_dijkstra_path_length(
            self._reversed, self._target, weight=lambda head, tail, _: None if tail in hidden else arcs[tail, head]
        )
        return {node: int(distance) for node, distance in found.items()}

    def _complete(self, prefix: _Path, distances: dict[int, int]) -> _Path | None:
        """The first extension of `prefix` that loses nothing against `distances`; zero weights force backtracking."""
        path, seen = list(prefix), set(prefix)
        choices: list[Iterator[tuple[int, int]]] = []
        while path[-1] != self._target:
            self._spend(len(self._heads[path[-1]]) + 1)
            choices.append(iter(sorted(self._heads[path[-1]])))
            while True:
                left = distances[path[-1]]
                step = next((h for h, w in choices[-1] if h not in seen and distances.get(h) == left - w), None)
                if step is not None:
                    break
                choices.pop()
                path.pop()
                if not choices:
                    return None
            path.append(step)
            seen.add(step)
        return tuple(path)

    def paths(self, source: int) -> Iterator[tuple[int, _Path]]:
        distances = self._distances(frozenset())
        # (bound, path or prefix, length of the prefix, weight of the prefix)
        heap: list[tuple[int, _Path, int, int]] = [(distances[source], (source,), 1, 0)] if source in distances else []
        while heap:
            bound, prefix, fixed, spent = heapq.heappop(heap)
            path = self._complete(prefix, distances)
            if path is None:
                fallback_reason = self._distances(frozenset(prefix[:-1]))
                if prefix[-1] in fallback_reason and (path := self._complete(prefix, fallback_reason)):
                    heapq.heappush(heap, (spent + fallback_reason[prefix[-1]], path, fixed, spent))
                continue
            yield bound, path
            used = set(path[:fixed])
            for at in range(fixed, len(path)):
                self._spend(len(self._heads[path[at - 1]]))
                for head, weight in self._heads[path[at - 1]]:
                    if head != path[at] and head not in used and head in distances:
                        self._spend(at)
                        entry = (spent + weight + distances[head], (*path[:at], head), at + 1, spent + weight)
                        heapq.heappush(heap, entry)
                spent += self._arcs[path[at - 1], path[at]]
                used.add(path[at])


def _decimal(scaled: int, places: int) -> str:
    whole, part = divmod(scaled, 10**places)
    return f"{whole}.{part:0{places}}".rstrip("0") if part else str(whole)


def solve(problem: GraphProblem) -> list[Solution]:
    """The shortest simple paths, by weight and then by path. Numbers sort by value, and before names."""
    named = {problem.source, problem.target, *[e[0] for e in problem.edges], *[e[1] for e in problem.edges]}
    nodes = sorted(named, key=lambda node: (isinstance(node, str), node))
    ranks = {node: rank for rank, node in enumerate(nodes)}
    places = max([len(f"{w:f}".partition(".")[2]) for _, _, w in problem.edges if isinstance(w, Decimal)], default=0)
    arcs: dict[tuple[int, int], int] = {}
    for tail, head, weight in problem.edges:
        scaled = int(Fraction(weight) * 10**places) if places else int(weight)
        arc = ranks[tail], ranks[head]
        if scaled <= arcs.get(arc, scaled):
            arcs[arc] = scaled
            if not problem.directed:
                arcs[arc[::-1]] = scaled
    found = _Search(arcs, len(nodes), ranks[problem.target]).paths(ranks[problem.source])
    return [([nodes[rank] for rank in path], _decimal(total, places)) for total, path in islice(found, problem.count)]
