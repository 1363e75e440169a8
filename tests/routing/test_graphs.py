import contextlib
import json
from collections import Counter
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.routing.graphs import NotUnderstood, read_graph

ASK = "Find the shortest path from A to C."
TRIANGLE = {("A", "B", 1), ("B", "C", 2), ("A", "C", 5)}
QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.mark.parametrize(
    ("text", "directed"),
    [
        ("A -> B: 1, B -> C: 2, A -> C: 5.", True),
        ("A→B (1); B→C (2); A→C (5)", True),
        ("Edges (from -> to, cost):\n- A -> B, cost 1\n- B -> C, cost 2\n- A -> C, cost 5", True),
        ("1. A => B [weight=1]\n2. B => C [weight=2]\n3. C <- A w=5", True),
        ("A -1-> B, B --2--> C, A -(5)-> C", True),
        ("A <-> B = 1\nB <-> C = 2\nA <-> C = 5", False),
        ("A -- B 1, B -- C 2, A -- C 5", False),
        ("Roads: A-B 1km, B-C 2 km, A-C 5 km.", False),
        ("A directed graph has edges (u, v, w): (A, B, 1), (B, C, 2), (A, C, 5).", True),
        ("Undirected. edges = [('A', 'B', 1), ('B', 'C', 2), ('A', 'C', 5)]", False),
        ("The road between A and B is 1 mile long. B and C are 2 miles apart. A is 5 miles from C.", False),
        ("There are one-way flights from A to B costing $1, from B to C costing $2 and from A to C costing $5.", True),
        ("A is connected to B with a weight of 1. B connects to C with weight 2. A to C takes 5.", False),
        ("I have three cities: A, B and C. A to B is 1, B to C is 2, A to C is 5. Roads go both ways.", False),
        ("A road connects A and B (length 1). A road connects B and C (2). A road joins A and C (5).", False),
        ("| From | To | Cost |\n|---|---|---|\n| A | B | 1 |\n| B | C | 2 |\n| A | C | 5 |", True),
        ("weight,target,source\n1,B,A\n2,C,B\n5,C,A", True),
        ("An undirected graph with 3 nodes and 3 edges:\nA B 1\nB C 2\nA C 5", False),
        ("Adjacency list:\nA: B(1), C(5)\nB: C(2)\nC:", True),
        ("From A you can go to B (cost 1) or C (cost 5). From B you can go to C (cost 2).", True),
        ("It takes 1 hour to get from A to B. It takes 2 hours from B to C. It takes 5 hours from A to C.", True),
        ("Directed G = (V, E), V = {A, B, C}, E = {(A,B,1), (B,C,2), (A,C,5)}.", True),
        ("A leads to B in 1 minute. B leads to C in 2 minutes. A leads to C in 5 minutes.", True),
        ("(A, B, 1), (B, C, 2), (A, C, 5). Edges can only be traversed in the given direction.", True),
        ("A -> B (1), C (5)\nB -> C (2)", True),
        ("Edges (source, target, weight): (A, B, 1), (B, C, 2), (A, C, 5).", True),
        ("Edges (from, to, cost): (A, B, 1), (B, C, 2), (A, C, 5). Treat the graph as undirected.", False),
        ("digraph G { A -> B [weight=1]; B -> C [weight=2]; A -> C [weight=5]; }", True),
        ("graph LR\nA -->|1| B\nB -->|2| C\nA -->|5| C", True),
        ("Node A has an edge to B with weight 1 and to C with weight 5, B has an edge to C with weight 2.", True),
        ("A has edges to B (1) and C (5). B has an edge to C (2).", True),
        ("A: B(1), C(5)\nB: C(2)\nC: none\n", True),
        ("Let G be a directed graph with vertex set {A, B, C} and edges (A,B,1), (B,C,2), (A,C,5).", True),
        ("graph = {'A': {'B': 1, 'C': 5}, 'B': {'C': 2}, 'C': {}}", True),
        ("```python\n{'A': [('B', 1), ('C', 5)], 'B': [('C', 2)], 'C': []}\n```", True),
        ('{"directed": true, "nodes": ["A", "B", "C"], "edges": [["A","B",1], ["B","C",2], ["A","C",5]]}', True),
    ],
)
def test_notations(text: str, directed: bool) -> None:
    for prompt in (f"{text}\n{ASK}", f"{ASK}\n{text}"):
        problem = read_graph(prompt)
        assert (set(problem.edges), problem.directed) == (TRIANGLE, directed)
        assert (problem.source, problem.target, problem.count, problem.form) == ("A", "C", 1, "sentence")


@pytest.mark.parametrize(
    ("question", "count", "form"),
    [
        ("What's the cheapest way to get from A to C? Thanks!", 1, "sentence"),
        ("Give me the three shortest routes between A and C, sorted by total weight.", 3, "sentence"),
        ("List the top-2 shortest simple paths from node A to node C as JSON.", 2, "json"),
        ("Find the k shortest paths from A to C, where k = 4.", 4, "sentence"),
        ("Source: A\nTarget: C\nCompute the minimum-cost path. Return only JSON.", 1, "json"),
        ("I need to travel from A to C. Which route is the fastest, and how long does it take?", 1, "sentence"),
        ("Starting at A, what is the quickest way to reach C?", 1, "sentence"),
        ("Use Dijkstra's algorithm to find the shortest distance to C from A.", 1, "sentence"),
        ("Source: A\nTarget: C\nP: 2\nFind the top P shortest paths.", 2, "sentence"),
        ("source=A, target=C, top_k=3. Return the shortest paths.", 3, "sentence"),
        ("Find the least costly path from A to C. Only output the path. If there is none, say so.", 1, "sentence"),
        ("Top 2 shortest paths from A to C? A path may not visit the same node twice.", 2, "sentence"),
        ("Top 4 shortest paths from A to C? If there are fewer than 4, return all that exist.", 4, "sentence"),
        ("Top 2 shortest paths from A to C? Format: submit_paths(paths=[p1, p2], weights=[w1, w2])", 2, "call"),
        ("Shortest path from A to C? Call the submit_paths tool exactly once.", 1, "call"),
        ("Find the 2 shortest paths from A to C, from lowest to highest weight. Keep it short.", 2, "sentence"),
        ("Shortest path from A to C, as JSON? Do not include any other text. Ties are broken arbitrarily.", 1, "json"),
        ("What is the least amount of time it takes to get from A to C? Nodes cannot be repeated.", 1, "sentence"),
        ("shortest path a -> c?", 1, "sentence"),
        ("Which path from A to C has the lowest total cost? If there is no path, say so.", 1, "sentence"),
        ("Shortest path from A to C? Call submit_paths(paths=[[...]], weights=[...]).", 1, "call"),
        ('Shortest path from A to C? Reply in JSON like {"path": ["X", "Y"], "cost": 9}.', 1, "json"),
    ],
)
def test_questions(question: str, count: int, form: str) -> None:
    problem = read_graph(f"A -> B: 1, B -> C: 2, A -> C: 5.\n{question}")
    assert set(problem.edges) == TRIANGLE
    assert (problem.source, problem.target, problem.count, problem.form) == ("A", "C", count, form)


@pytest.mark.parametrize("edges", ["A -> B: 1, B -> C: 2, A -> C: 5.", "A-B, B-C, A-C.", "A: B, C\nB: C\n"])
@pytest.mark.parametrize(
    "question",
    [
        "Find the shortest path from A to C with 3 edges.",
        "Find the shortest path from A to C that includes every node.",
        "Find the shortest path from A to C using edge A-B.",
        "Find the shortest path from A to C and back.",
        "Find the shortest path from A to B to C.",
        "Find the shortest path from A to C and from B to C.",
        "Find the second shortest path from A to C.",
        "Find the longest path from A to C.",
        "Find the minimum cut between A and C.",
        "Find the shortest path from A to Z.",
        "What is the cheapest direct flight from A to C?",
        "Is the shortest path from A to C direct?",
        "Find the shortest path from A to C, and return to the start.",
        "Find the shortest way from A to C and then home.",
        "Find the shortest path from A to C and return.",
        "Find the fastest route from A to C in 4 minutes.",
        "Give another shortest path from A to C.",
        "Find the shortest return trip from A to C.",
        "What is the smallest edge weight on the path from A to C?",
        "How many shortest paths are there from A to C?",
        "Is the shortest path from A to C 3?",
        "Write code that finds the shortest path from A to C.",
        "Give me a Python function for the shortest path from A to C.",
        f"Waypoint: B\n{ASK}",
        f"{ASK} Each edge costs double on Sundays.",
        f"{ASK} Answer in French.",
    ],
)
def test_conditions_and_other_questions_are_refused(edges: str, question: str) -> None:
    with pytest.raises(NotUnderstood):
        read_graph(f"{edges} {question}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A -> B: 1, B ~ C: 2, A -> C: 9.", "B ~ C"),
        ("A -> B: 1, B -> C.", "no weight"),
        ("An undirected graph: A -> B: 1, B <-> C: 2.", "undirected"),
        ("A to B 1, B to C 2 (one-way), A to C 9.", "some edges only"),
        ("A-B 1 km, B-C 2 miles.", "units"),
        ("A graph with 3 edges: A-B 1, B-C 2.", "3 edges, but 2"),
        ("Edges are (target, source, weight): (B, A, 1), (C, B, 2).", "target, source"),
        ("A-B 1" + "0" * 30 + ", B-C 1.", "31 digits"),
        ("A-B 1, B-C 1. k = 101.", "101 paths.*100"),
        ("\n" + "0 -> 1, weight: 1\n" * 20_001, "20,001 edges"),
        (" " * 1_000_000, "characters"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_the_part(text: str, message: str) -> None:
    with pytest.raises(NotUnderstood, match=message):
        read_graph(f"{text} {ASK}")


def test_names_may_be_several_words_or_everyday_words() -> None:
    problem = read_graph("Home - New York: 0.5, New York - Kansas City: 2. Best route from Home to Kansas City?")
    assert problem.edges == (("Home", "New York", Decimal("0.5")), ("New York", "Kansas City", 2))


def test_unweighted_chains_and_two_way_arrows() -> None:
    problem = read_graph("0 -> 1 -> 2, 2 <-> 3. Which path from 0 to 3 has the fewest hops?")
    assert (problem.edges, problem.weighted) == (((0, 1, 1), (1, 2, 1), (2, 3, 1), (3, 2, 1)), False)


def test_a_declared_node_needs_no_edge() -> None:
    assert read_graph("Nodes 0 to 4. Edges: 0-1, 1-2. Shortest path from 0 to 4?").target == 4


@pytest.mark.parametrize("text", ["0 -> 1, 2\n1 -> 2, 3", "0: 1 2\n1: 2 3", "[[0, 1, 4], [1, 0, 2], [4, 2, 0]]"])
def test_numbers_with_two_readings_are_refused(text: str) -> None:
    with pytest.raises(NotUnderstood, match="cannot tell whether"):
        read_graph(f"{text}\nShortest path from 0 to 2?")


STYLES = [
    "{0} -> {1}, weight: {2}",
    "{0} → {1} ({2})",
    "({0}, {1}, {2}),",
    "{0} to {1} costs {2}.",
    "There is an edge from {0} to {1} with weight {2}.",
    "{0},{1},{2}",
    "| {0} | {1} | {2} |",
    "{0}: {1} ({2})",
    '"{0}": {{"{1}": {2}}},',
    '{{"weight": {2}, "source": "{0}", "target": "{1}"}},',
]


@st.composite
def graphs(draw: st.DrawFn) -> list[tuple[object, object, object]]:
    names = draw(st.sampled_from([[0, 1, 2, 10], list("AIKS"), list("abuv"), ["Oslo", "Le Mans", "San José", "n1"]]))
    weights = st.integers(0, 999) | st.decimals(0, 99, places=2)
    return draw(st.lists(st.tuples(st.sampled_from(names), st.sampled_from(names), weights), min_size=1, max_size=8))


@QUICK
@given(graphs())
def test_round_trip(edges: list[tuple[object, object, object]]) -> None:
    for style in STYLES:
        lines = "\n".join(style.format(*edge) for edge in edges)
        question = f"Find the 2 shortest paths from {edges[0][0]} to {edges[-1][1]}."
        problem = read_graph(f"A directed graph:\n{lines}\n{question}")
        assert Counter(problem.edges) == Counter(edges)
        assert (problem.source, problem.target) == (edges[0][0], edges[-1][1])


def test_indented_json() -> None:
    adjacency = {"A": {"B": 1, "C": 5}, "B": {"C": 2}}
    for graph in (adjacency, sorted(TRIANGLE), [{"from": u, "to": v, "cost": w} for u, v, w in TRIANGLE]):
        problem = read_graph(f"This directed graph is in JSON:\n{json.dumps(graph, indent=2)}\n{ASK}")
        assert (set(problem.edges), problem.form) == (TRIANGLE, "sentence")


PIECES = [
    "A",
    "B",
    "C",
    "0",
    "1",
    "2.5",
    "²",
    "->",
    "-",
    "<->",
    ",",
    ":",
    "(",
    ")",
    "[",
    "]",
    "{",
    "}",
    "|",
    "\n",
    ".",
    "from",
    "to",
    "and",
    "nodes",
    "edge",
    "weight",
    "top",
    "km",
    "§",
    "json",
    "shortest",
]


@QUICK
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=30), st.sampled_from(["", " "]))
def test_only_its_own_error_is_raised(pieces: list[str], glue: str) -> None:
    for prompt in (f"{glue.join(pieces)} {ASK}", f"A-C 1\n{glue.join(pieces)}\n{ASK}"):
        with contextlib.suppress(NotUnderstood):
            read_graph(prompt)
