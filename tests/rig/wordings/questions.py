"""Questions about paths, and traps that look like them. Answers are found by trying every simple path."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from random import Random

from rig.wordings.notations import PEOPLE, SETTINGS, Edge, Graph, listed, opening, random_graph

Path = tuple[str, ...]
Ranked = list[tuple[Decimal, Path]]
Gold = dict[str, object]


def ranked(arcs: list[Edge], source: str, target: str) -> Ranked:
    """Every simple path from `source` to `target` with its weight, the lightest first."""

    def extend(path: Path, weight: Decimal) -> Iterator[tuple[Decimal, Path]]:
        if path[-1] == target:
            yield weight, path
            return
        for u, v, step in arcs:
            if u == path[-1] and v not in path:
                yield from extend((*path, v), weight + step)

    return sorted(extend((source,), Decimal(0)))


def best(paths: Ranked, count: int = 1) -> Gold:
    """The weights of the `count` lightest paths, and every path that could stand among them."""
    weights = [weight for weight, _ in paths[:count]]
    tied = [{"path": list(path), "weight": str(weight)} for weight, path in paths if weight <= weights[-1]]
    return {"weights": list(map(str, weights)), "paths": tied}


class _Unsuitable(Exception):
    """The graph that was drawn does not suit the question."""


def _require(condition: object) -> None:
    if not condition:
        raise _Unsuitable


@dataclass
class Draw:
    """A graph and two of its nodes, about which a question is to be asked."""

    random: Random
    graph: Graph
    source: str
    target: str

    def __post_init__(self) -> None:
        self.paths = ranked(self.graph.arcs(), self.source, self.target)

    def say(self, *forms: str, **more: object) -> str:
        """Fill in one of `forms`."""
        graph, setting, choice = self.graph, self.graph.setting, self.random.choice
        s, t = graph.call(self.source), graph.call(self.target)
        ends = f"from {s} to {t}" if graph.directed or self.random.random() < 0.7 else f"between {s} and {t}"
        words = {
            "best": choice(setting.best) if graph.weighted else "shortest",
            "path": choice(["path", "path", "route"]),
            "total": f"total {setting.weight}" if graph.weighted else "length",
        }
        return choice(forms).format(s=s, t=t, ends=ends, **{**vars(setting), **words, **more})

    def ask(self, clause: str = "") -> str:
        return self.say(
            "What is the {best} {path} {ends}{clause}?",
            "Find the {best} {path} {ends}{clause}.",
            "Please give me the {best} {path} {ends}{clause}.",
            "Determine the {best} {path} {ends}{clause}, and state its {total}.",
            "Can you work out the {best} way to get from {s} to {t}{clause}?",
            "I need the {best} {path} {ends}{clause}.",
            "Starting at {s}, what's the {best} {path} to {t}{clause}?",
            "Which {path} {ends}{clause} has the smallest {total}?",
            clause=clause,
        )

    def under(self, clauses: tuple[str, ...], sentences: tuple[str, ...], **more: object) -> str:
        """Ask for the best path under a condition, given within the question or as a sentence beside it."""
        if clauses and self.random.random() < 0.55:
            return self.ask(" " + self.say(*clauses, **more))
        return " ".join(self.random.sample([self.ask(), self.say(*sentences, **more)], 2))

    def changed(self, paths: Ranked) -> Gold:
        """The answer among `paths`, which must differ from the plain one so that ignoring a condition shows."""
        _require(self.paths and (paths[0][0] != self.paths[0][0] if paths else self.random.random() < 0.08))
        return best(paths)

    def keeping(self, allowed: Callable[[Path], bool]) -> Gold:
        return self.changed([(weight, path) for weight, path in self.paths if allowed(path)])

    def redrawn(self, edges: list[Edge]) -> Gold:
        return self.changed(ranked(replace(self.graph, edges=edges).arcs(), self.source, self.target))

    def inner(self) -> str:
        """A node within the best path."""
        _require(self.paths and len(self.paths[0][1]) > 2)
        return self.random.choice(self.paths[0][1][1:-1])

    def step(self) -> tuple[str, str]:
        """An edge of the best path."""
        _require(self.paths)
        return self.random.choice(list(pairwise(self.paths[0][1])))

    def edge_name(self, u: str, v: str) -> str:
        u, v = self.graph.call(u), self.graph.call(v)
        return f"{self.graph.setting.edge} " + (f"from {u} to {v}" if self.graph.directed else f"between {u} and {v}")

    def other(self) -> str:
        return self.random.choice([name for name in self.graph.names if name not in (self.source, self.target)])


def _path(draw: Draw) -> tuple[str, Gold]:
    if draw.random.random() < 0.1:
        ends = f"Source: {draw.source}\nTarget: {draw.target}\n"
        return ends + draw.say("Find the {best} {path} from the source to the target."), best(draw.paths)
    return draw.ask(), best(draw.paths)


def _weight(draw: Draw) -> tuple[str, Gold]:
    weighted = ("What is the minimum {total} {ends}?", "Compute the lowest possible {total} of going from {s} to {t}.")
    hops = ("What is the fewest number of hops {ends}?", "How many steps does it take to get from {s} to {t}, at best?")
    return draw.say(
        "What is the {total} of the {best} {path} {ends}?",
        "How long is the shortest {path} {ends}?",
        "Calculate the shortest distance {ends}.",
        *(weighted if draw.graph.weighted else hops),
    ), best(draw.paths)


def _several(draw: Draw) -> tuple[str, Gold]:
    count = draw.random.randint(2, 4)
    return draw.say(
        "Find the top {k} {best} {path}s {ends}.",
        "What are the {word} {best} {path}s {ends}?",
        "List the {k} {best} simple paths {ends}, best first.",
        "Give the k shortest paths {ends}, where k = {k}.",
        k=count,
        word=("two", "three", "four")[count - 2],
    ), best(draw.paths, count)


def _all_shortest(draw: Draw) -> tuple[str, Gold]:
    count = sum(weight == draw.paths[0][0] for weight, _ in draw.paths)
    _require(count > 1)
    return draw.say(
        "Find all shortest paths {ends}.",
        "List every {best} {path} {ends}.",
        "What are all the {best} {path}s {ends}?",
        "Find the {best} {path} {ends}. If several are tied, list them all.",
    ), best(draw.paths, count)


def _reachable(draw: Draw) -> tuple[str, Gold]:
    _require(not draw.paths or draw.random.random() < 0.4)
    return draw.say(
        "Is there a {path} {ends}?",
        "Does a {path} exist {ends}?",
        "Is {t} reachable from {s}?",
        "Can I get from {s} to {t}?",
        "Determine whether {t} can be reached from {s}.",
        "Is it possible to travel from {s} to {t}?",
        "Tell me if there is any {path} {ends}.",
    ), {"reachable": bool(draw.paths)}


def _avoiding_nodes(draw: Draw) -> tuple[str, Gold]:
    avoided = sorted({draw.inner(), *[draw.other()] * (draw.random.random() < 0.3)})
    names = list(map(draw.graph.call, avoided))
    return draw.under(
        ("avoiding {x}", "that avoids {x}", "without passing through {y}", "that does not visit {y}"),
        ("Avoid {x}.", "The {path} must not go through {y}.", "Do not use {y}.", "You may not enter {y}."),
        x=listed(names),
        y=listed(names, "or"),
    ), draw.keeping(lambda path: not set(avoided) & set(path))


def _avoiding_edge(draw: Draw) -> tuple[str, Gold]:
    step = draw.step()
    return draw.under(
        ("without using the {x}", "avoiding the {x}", "that does not use the {x}"),
        ("The {x} is closed.", "Do not use the {x}.", "The {x} cannot be used."),
        x=draw.edge_name(*step),
    ), draw.redrawn([edge for edge in draw.graph.edges if {*edge[:2]} != {*step}])


def _via(draw: Draw) -> tuple[str, Gold]:
    stop, arcs = draw.other(), draw.graph.arcs()
    through = [(weight, path) for weight, path in draw.paths if stop in path]
    # People disagree on whether such a path may visit a node twice, so only cases where that is no gain are asked.
    _require(through and through[0][0] == ranked(arcs, draw.source, stop)[0][0] + ranked(arcs, stop, draw.target)[0][0])
    return draw.under(
        ("via {x}", "that passes through {x}", "going through {x}", "with a stop at {x}"),
        ("The {path} must pass through {x}.", "It has to include {x}.", "You must visit {x} on the way."),
        x=draw.graph.call(stop),
    ), draw.changed(through)


def _hops(draw: Draw) -> tuple[str, Gold]:
    limit = draw.random.randint(2, 3)
    return draw.under(
        ("using at most {k} {edge}s", "with no more than {k} hops", "in {k} hops or fewer", "within {k} hops"),
        ("Use at most {k} {edge}s.", "The {path} may have no more than {k} {edge}s.", "The hop limit is {k}."),
        k=draw.random.choice([limit, limit, ("two", "three")[limit - 2]]),
    ), draw.keeping(lambda path: len(path) - 1 <= limit)


def _negative(draw: Draw) -> tuple[str, Gold]:
    arcs = draw.graph.arcs()
    _require(draw.paths and any(weight < 0 for *_, weight in arcs))
    on_cycles = {u for u, v, weight in arcs if (back := ranked(arcs, v, u)) and weight + back[0][0] < 0}
    # People disagree about a negative cycle that lies off the way, so that case is not asked.
    on_the_way = any(ranked(arcs, draw.source, node) and ranked(arcs, node, draw.target) for node in on_cycles)
    _require(on_the_way or (not on_cycles and draw.random.random() < 0.3))
    note = draw.say("", "", "Some weights are negative. ", "Note that weights may be negative. ", "Use Bellman-Ford. ")
    ending = draw.say("", "", " If there is a negative cycle, say so.")
    return note + draw.ask() + ending, {"negative_cycle": True} if on_cycles else best(draw.paths)


def _changed_weights(draw: Draw) -> tuple[str, Gold]:
    _require(draw.graph.weighted)
    step, edges = draw.step(), draw.graph.edges
    rules: list[tuple[str, Callable[[Edge], Decimal]]] = [
        ("Because of the weather, every {weight} is doubled today.", lambda edge: edge[2] * 2),
        ("Everything takes three times as much at the moment.", lambda edge: edge[2] * 3),
        ("The figures above are for a round trip, so halve them.", lambda edge: edge[2] / 2),
        ("Each {edge} also carries a surcharge of 5.", lambda edge: edge[2] + 5),
        ("Ignore the numbers and treat all {edge}s alike.", lambda _: Decimal(1)),
        ("Update: the {x} now has {weight} 1000.", lambda edge: Decimal(1000) if {*edge[:2]} == {*step} else edge[2]),
        ("The {x} is free.", lambda edge: Decimal(0) if {*edge[:2]} == {*step} else edge[2]),
    ]
    rule, weigh = draw.random.choice(rules)
    return draw.under((), (rule,), x=draw.edge_name(*step)), draw.redrawn([(*e[:2], weigh(e)) for e in edges])


def _changed_graph(draw: Draw) -> tuple[str, Gold]:
    graph, node, step = draw.graph, draw.inner(), draw.step()
    heaviest = max(weight for *_, weight in graph.edges)
    without_node = [edge for edge in graph.edges if node not in edge[:2]]
    without_step = [edge for edge in graph.edges if {*edge[:2]} != {*step}]
    lighter = [edge for edge in graph.edges if edge[2] < heaviest]
    rules = [
        ("{X} is flooded.", without_node),
        ("Unfortunately {x} went offline this morning.", without_node),
        ("I'd rather stay well clear of {x}.", without_node),
        ("Oops, the {y} was a typo and doesn't exist.", without_step),
        ("A storm has destroyed the {y}.", without_step),
    ]
    if graph.weighted:
        rules += [("Only {edge}s with a {weight} below {z} are usable.", lighter)] * 2
    if graph.directed:
        backwards = [(v, u, weight) for u, v, weight in graph.edges]
        rules += [
            ("Reverse every {edge} first.", backwards),
            ("Pedestrians like me can walk against the arrows.", graph.edges + backwards),
        ]
    rule, edges = draw.random.choice(rules)
    words = {"X": opening(graph, node), "x": graph.call(node), "y": draw.edge_name(*step), "z": heaviest}
    return draw.under((), (rule,), **words), draw.redrawn(edges)


def _odd_condition(draw: Draw) -> tuple[str, Gold]:
    count, step = draw.random.randint(2, 4), draw.random.choice(draw.graph.edges)[:2]
    rules: list[tuple[str, Callable[[Path], bool]]] = [
        ("with exactly {k} {edge}s", lambda path: len(path) - 1 == count),
        ("with at least {k} {edge}s", lambda path: len(path) - 1 >= count),
        ("with fewer than {k} {edge}s", lambda path: len(path) - 1 < count),
        ("with at most {j} intermediate {nodes}", lambda path: len(path) - 2 < count),
        ("with an even number of {edge}s", lambda path: len(path) % 2 == 1),
        ("that visits every {node}", lambda path: len(path) == len(draw.graph.names)),
        ("that uses the {x}", lambda path: {*step} in map(set, pairwise(path))),
        ("other than the direct one", lambda path: len(path) > 2),
    ]
    rule, allowed = draw.random.choice(rules)
    return draw.ask(" " + draw.say(rule, k=count, j=count - 1, x=draw.edge_name(*step))), draw.keeping(allowed)


def _other_question(draw: Draw) -> tuple[str, Gold]:
    return draw.say(
        "What is the longest simple {path} {ends}?",
        "What is the most expensive {path} {ends}?",
        "What is the maximum flow from {s} to {t}?",
        "How many different {path}s are there {ends}?",
        "Is there a direct {edge} {ends}?",
        "Are there two {path}s {ends} that share no {edge}?",
        "Write a Python function that finds the {best} {path} {ends}.",
        "Write a short poem about the {best} {path} {ends}.",
        "Which {node} is farthest from {s} by shortest {path}?",
        "Find the shortest {path}s from {s} to all other {nodes}.",
        "Find the {best} round trip from {s} to {t} and back.",
        "Which {edge}, if removed, would lengthen the shortest {path} {ends} the most?",
        "Which {node} is visited second on the {best} {path} {ends}?",
        "Find the {path} {ends} whose heaviest {edge} is as light as possible.",
        "Find the {best} {path} {ends}. Then tell me whether the graph is bipartite.",
        "Find the {best} {path} {ends}, and multiply its {total} by the number of {nodes}.",
        "Translate into French: what is the {best} {path} {ends}?",
        "I already know the {best} {path} {ends}. What is the minimum spanning tree?",
        "The first {edge} in the list has since been removed. Find the {best} {path} {ends}.",
        "Find the {best} {path} {ends}. Disregard the last {edge}.",
        "Find the {best} {path} {ends}. Our van is too tall for some of the tunnels.",
        "Find the {best} {path} {ends}. Changing from one {edge} to the next costs extra.",
    ), {}


def _second_best(draw: Draw) -> tuple[str, Gold]:
    question = draw.say("What is the second {best} {path} {ends}?", "Find the runner-up to the {best} {path} {ends}.")
    return question, draw.changed(draw.paths[1:])


_QUESTIONS = {
    _path: 22,
    _weight: 12,
    _several: 7,
    _all_shortest: 5,
    _reachable: 10,
    _avoiding_nodes: 6,
    _avoiding_edge: 4,
    _via: 5,
    _hops: 5,
    _negative: 5,
}
# A reader need not understand these, but must not answer as if they were plain questions.
_TRAPS = {_changed_weights: 4, _changed_graph: 5, _odd_condition: 4, _other_question: 6, _second_best: 1}


def _drawn(random: Random, negative: bool = False) -> Draw:
    setting = random.choice(SETTINGS[:6] if negative else (*SETTINGS, PEOPLE))
    weighted = negative or (setting is not PEOPLE and random.random() < 0.75)
    graph = random_graph(random, setting, negative or random.random() < 0.5, weighted, negative)
    return Draw(random, graph, *random.sample(graph.names, 2))


def random_question(random: Random) -> tuple[Draw, str, Gold]:
    """A graph, a question about it, and the answer with the kind of question."""
    kinds = _QUESTIONS | _TRAPS
    [kind] = random.choices([*kinds], [*kinds.values()])
    while True:
        draw = _drawn(random, negative=kind is _negative)
        with suppress(_Unsuitable):
            _require(draw.paths or kind is _reachable or random.random() < 0.2)
            question, gold = kind(draw)
            return draw, question, {"question": kind.__name__.strip("_"), "trap": kind in _TRAPS} | gold
