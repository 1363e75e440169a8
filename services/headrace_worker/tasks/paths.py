"""Solves a graph problem exactly."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import islice, pairwise

import networkx as nx

from headrace.routing.graphs import MAX_PATHS, GraphProblem, Node

#: Time is bounded in steps (about one edge looked at), so a problem is solved or refused alike on every worker.
MAX_STEPS = 4_000_000

_Path = tuple[int, ...]
_Arcs = dict[tuple[int, int], int]
_State = tuple[int, frozenset[int]]  # a node, and the waypoints that are still to be passed
#: A path's nodes, and its weight as exact decimal text.
Solution = tuple[list[Node], str]


class TooMuchWork(ValueError):
    """The problem is beyond the bounds of the solver."""


class NegativeCycle(ValueError):
    """A cycle of negative weight lies on the way, so no route is the shortest."""

    def __init__(self, cycle: list[Node]) -> None:
        super().__init__(" -> ".join(map(str, cycle)))
        self.cycle = cycle


class _Budget:
    def __init__(self) -> None:
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise TooMuchWork(f"the search passed its limit of {MAX_STEPS:,} steps; ask for fewer paths or conditions")


class _Search:
    """Simple paths in the order of (weight, path), by Lawler's partitioning.

    Each heap entry stands for all paths with one prefix, under a lower bound on their weight. A prefix sorts before
    its extensions, so ties come out in order without being listed, which nx.shortest_simple_paths cannot offer.
    """

    def __init__(self, arcs: _Arcs, nodes: int, target: int, budget: _Budget) -> None:
        self._arcs = arcs
        self._target = target
        self._spend = budget.spend
        self._heads: list[list[tuple[int, int]]] = [[] for _ in range(nodes)]
        for (tail, head), weight in arcs.items():
            self._heads[tail].append((head, weight))
        self._reversed: nx.DiGraph[int] = nx.DiGraph()
        self._reversed.add_node(target)
        self._reversed.add_edges_from([(head, tail) for tail, head in arcs])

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
                detours = self._distances(frozenset(prefix[:-1]))
                if prefix[-1] in detours and (path := self._complete(prefix, detours)):
                    heapq.heappush(heap, (spent + detours[prefix[-1]], path, fixed, spent))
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


class _ConstrainedSearch:
    """Simple paths that pass waypoints or have few edges, in the order of (weight, path), by Yen's algorithm."""

    def __init__(self, arcs: _Arcs, target: int, via: frozenset[int], max_hops: int | None, budget: _Budget) -> None:
        self._arcs, self._target, self._via, self._max_hops, self._spend = arcs, target, via, max_hops, budget.spend
        self._heads: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for (tail, head), weight in arcs.items():
            self._heads[tail].append((head, weight))

    def _walk(self, prefix: _Path, taken: frozenset[int], banned: frozenset[_State]) -> tuple[int, _Path] | None:
        """The best extension of `prefix` whose next node is not `taken`. It may repeat a node after a waypoint."""
        heap = [(sum(self._arcs[arc] for arc in pairwise(prefix)), prefix, self._via.difference(prefix))]
        fewest: dict[_State, int] = {}
        hidden = set(prefix)
        while heap:
            total, path, left = heapq.heappop(heap)
            # Under a limit, a heavier walk to the same state is worth extending if it has fewer edges.
            hops = 0 if self._max_hops is None else len(path) - 1
            if fewest.get((path[-1], left), hops + 1) <= hops:
                continue
            fewest[path[-1], left] = hops
            if path[-1] == self._target and not left:
                return total, path
            if path[-1] == self._target or hops == self._max_hops:
                continue
            self._spend(len(self._heads[path[-1]]) * (4 + len(path) // 16) + 1)
            for head, weight in self._heads[path[-1]]:
                after = left - {head} if head in left else left
                if head not in hidden and (head, after) not in banned and not (path is prefix and head in taken):
                    heapq.heappush(heap, (total + weight, (*path, head), after))
        return None

    def _best(self, prefix: _Path, taken: frozenset[int]) -> tuple[int, _Path] | None:
        """The best simple extension. Where the best walk visits a node twice, ban each of the two visits in turn."""
        heap: list[tuple[int, _Path, frozenset[_State]]] = []
        bans: list[frozenset[_State]] = [frozenset()]
        while True:
            for banned in bans:
                if walk := self._walk(prefix, taken, banned):
                    heapq.heappush(heap, (*walk, banned))
            if not heap:
                return None
            total, path, banned = heapq.heappop(heap)
            visits: dict[int, frozenset[int]] = {}
            left = self._via
            for node in path:
                left -= {node}
                if node in visits:
                    bans = [banned | {(node, visits[node])}, banned | {(node, left)}]
                    break
                visits[node] = left
            else:
                return total, path

    def paths(self, source: int) -> Iterator[tuple[int, _Path]]:
        # (weight, path, length of the prefix that is fixed, the nodes that may not follow the prefix)
        heap: list[tuple[int, _Path, int, frozenset[int]]] = []
        parts: list[tuple[_Path, frozenset[int]]] = [((source,), frozenset())]
        while True:
            for prefix, taken in parts:
                self._spend(len(prefix))
                if best := self._best(prefix, taken):
                    heapq.heappush(heap, (*best, len(prefix), taken))
            if not heap:
                return
            total, path, fixed, taken = heapq.heappop(heap)
            yield total, path
            self._spend(len(path) ** 2 // 16)
            parts = [
                (path[:at], frozenset({path[at], *(taken if at == fixed else ())})) for at in range(fixed, len(path))
            ]

    def every_path(self, source: int) -> list[tuple[int, _Path]]:
        """List the paths one by one, which is the only exact way among negative cycles."""
        found, stack = [], list[tuple[int, _Path]]([(0, (source,))])
        while stack:
            total, path = stack.pop()
            if path[-1] == self._target:
                found += [(total, path)] if self._via.issubset(path) else []
            elif len(path) - 1 != self._max_hops:
                self._spend(len(self._heads[path[-1]]) * len(path))
                stack += [(total + weight, (*path, head)) for head, weight in self._heads[path[-1]] if head not in path]
        return sorted(found)


def _on_the_way(arcs: _Arcs, source: int, target: int, via: frozenset[int]) -> _Arcs:
    """Keep the arcs that some walk from the source to the target can use."""
    graph: nx.DiGraph[int] = nx.DiGraph(list(arcs))
    graph.add_nodes_from((source, target, *via))
    kept = (nx.descendants(graph, source) | {source}) & (nx.ancestors(graph, target) | {target})
    for waypoint in via:
        kept &= nx.ancestors(graph, waypoint) | nx.descendants(graph, waypoint) | {waypoint}
    return {arc: weight for arc, weight in arcs.items() if kept.issuperset(arc) and via <= kept}


def _potentials(arcs: _Arcs, nodes: list[Node], budget: _Budget) -> list[int]:
    """Heights by Bellman-Ford, such that weight + tail's - head's is never negative. Raises NegativeCycle."""
    heights, parents = [0] * len(nodes), dict[int, int]()
    while True:
        budget.spend(2 * len(arcs))
        lowered = None
        for (tail, head), weight in arcs.items():
            if heights[tail] + weight < heights[head]:
                heights[head], parents[head], lowered = heights[tail] + weight, tail, head
        if lowered is None:
            return heights
        # Any cycle among the parents has a negative weight, and one appears if there is such a cycle.
        trail: dict[int, int] = {}
        while lowered in parents and lowered not in trail:
            trail[lowered], lowered = len(trail), parents[lowered]
        if lowered in trail:
            cycle = list(trail)[trail[lowered] :][::-1]
            first = cycle.index(min(cycle))
            raise NegativeCycle([nodes[rank] for rank in cycle[first:] + cycle[: first + 1]])


def _ranked(problem: GraphProblem, arcs: _Arcs, ranks: dict[Node, int]) -> Iterator[_Path]:
    source, target, budget = ranks[problem.source], ranks[problem.target], _Budget()
    via = frozenset(ranks[node] for node in problem.via)
    if min(arcs.values(), default=0) < 0:
        arcs = _on_the_way(arcs, source, target, via)
        try:
            heights = _potentials(arcs, list(ranks), budget)
        except NegativeCycle:
            if problem.max_hops is None:
                raise
            return (
                path for _, path in _ConstrainedSearch(arcs, target, via, problem.max_hops, budget).every_path(source)
            )
        # Johnson's reweighting adds the same to every path between the two ends, so it keeps their order.
        arcs = {(tail, head): weight + heights[tail] - heights[head] for (tail, head), weight in arcs.items()}
    if via or problem.max_hops is not None:
        return (path for _, path in _ConstrainedSearch(arcs, target, via, problem.max_hops, budget).paths(source))
    return (path for _, path in _Search(arcs, len(ranks), target, budget).paths(source))


def _decimal(scaled: int, places: int) -> str:
    whole, part = divmod(abs(scaled), 10**places)
    return "-" * (scaled < 0) + (f"{whole}.{part:0{places}}".rstrip("0") if part else str(whole))


def solve(problem: GraphProblem) -> list[Solution]:
    """The shortest simple paths, by weight and then by path. Numbers sort by value, and before names.

    For all the shortest paths, it returns up to one more than MAX_PATHS, to show that there are more.
    Raises NegativeCycle or TooMuchWork.
    """
    if problem.avoid & {problem.source, problem.target} or (problem.max_hops or 0) < 0:
        return []
    named = {
        problem.source,
        problem.target,
        *problem.via,
        *[e[0] for e in problem.edges],
        *[e[1] for e in problem.edges],
    }
    nodes = sorted(named, key=lambda node: (isinstance(node, str), node))
    ranks = {node: rank for rank, node in enumerate(nodes)}
    places = max([len(f"{w:f}".partition(".")[2]) for _, _, w in problem.edges if isinstance(w, Decimal)], default=0)
    closed = problem.avoid_edges | {arc[::-1] for arc in problem.avoid_edges if not problem.directed}
    arcs: _Arcs = {}
    for tail, head, weight in problem.edges:
        if tail in problem.avoid or head in problem.avoid or (tail, head) in closed:
            continue
        scaled = int(Fraction(weight) * 10**places) if places else int(weight)
        arc = ranks[tail], ranks[head]
        if scaled <= arcs.get(arc, scaled):
            arcs[arc] = scaled
            if not problem.directed:
                arcs[arc[::-1]] = scaled
    found = _ranked(problem, dict.fromkeys(arcs, 1) if problem.goal == "exists" else arcs, ranks)
    solutions: list[Solution] = []
    for path in islice(found, MAX_PATHS + 1 if problem.goal == "all_shortest" else problem.count):
        total = _decimal(sum(arcs[arc] for arc in pairwise(path)), places)
        if problem.goal == "all_shortest" and solutions and total != solutions[0][1]:
            break
        solutions.append(([nodes[rank] for rank in path], total))
    return solutions
