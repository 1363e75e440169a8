import json
from dataclasses import replace
from itertools import pairwise, permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.routing.graphs import GraphProblem, read_graph
from headrace_worker.tasks import paths
from headrace_worker.tasks.graph import answer
from headrace_worker.tasks.paths import TooMuchWork, solve

EDGES = "A->B 0.1, B->C 0.2, A->C 4."


def grid(side: int, weight: int) -> GraphProblem:
    across = [(n, n + 1, weight) for n in range(side * side) if (n + 1) % side]
    down = [(n, n + side, weight) for n in range(side * side - side)]
    return GraphProblem((*across, *down), False, 0, side * side - 1, 20)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(0, 2)), min_size=6, max_size=24),
    st.booleans(),
    st.integers(1, 30),
)
def test_against_brute_force(edges: list[tuple[int, int, int]], directed: bool, count: int) -> None:
    arcs = edges if directed else edges + [(v, u, w) for u, v, w in edges]
    cheapest = {(u, v): w for u, v, w in sorted(arcs, reverse=True)}
    candidates = [[2, *middle, 3] for size in range(5) for middle in permutations((0, 1, 4, 5), size)]
    possible = [path for path in candidates if all(arc in cheapest for arc in pairwise(path))]
    ranked = sorted((sum(cheapest[arc] for arc in pairwise(path)), path) for path in possible)
    assert solve(GraphProblem(tuple(edges), directed, 2, 3, count)) == [(p, str(w)) for w, p in ranked[:count]]


@pytest.mark.parametrize("weight", [0, 1])
def test_countless_ties_stay_within_the_bound(weight: int) -> None:
    found = solve(grid(20, weight))
    assert len(found) == 20
    assert found == sorted(found)
    assert {total for _, total in found} == {str(38 * weight)}


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Shortest path from A to C?", "The shortest path from A to C is A -> B -> C with a total weight of 0.3."),
        ("Shortest path from C to A?", "There is no path from C to A."),
        ("Shortest path from A to A?", "The shortest path from A to A is A with a total weight of 0."),
        (
            "Top 5 shortest paths from A to C? Use submit_paths.",
            'submit_paths(paths=[["A", "B", "C"], ["A", "C"]], weights=[0.3, 4])',
        ),
        ("Shortest path from A to B, as JSON.", '{"paths": [["A", "B"]], "weights": [0.1]}'),
        ("Shortest path from A to B? Return JSON with keys path and cost.", '{"path": ["A", "B"], "cost": 0.1}'),
        (
            'Shortest path from A to B? Format: {"paths": [{"path": [], "weight": 0}]}',
            '{"paths": [{"path": ["A", "B"], "weight": 0.1}]}',
        ),
    ],
)
def test_forms(question: str, expected: str) -> None:
    assert answer(read_graph(f"{EDGES} {question}")) == expected


def test_no_path_in_every_form() -> None:
    problem = read_graph(f"{EDGES} Shortest path from C to A?")
    assert json.loads(answer(replace(problem, form="json"))) == {"paths": [], "weights": [], "message": "no path"}
    assert answer(replace(problem, form="call")) == "There is no path from C to A.\nsubmit_paths(paths=[], weights=[])"


def test_an_assumed_direction_is_mentioned_where_it_matters() -> None:
    assert "two-way" in answer(read_graph("(0, 1, 2), (1, 2, 2). Shortest path from 2 to 0?"))
    assert "two-way" not in answer(read_graph("(0, 1, 2), (1, 2, 2). Shortest path from 0 to 2?"))


def test_an_answer_stands_where_only_the_other_direction_is_too_much_work(monkeypatch: pytest.MonkeyPatch) -> None:
    problem = replace(grid(10, 1), directed=True, direction_assumed=True, count=1)
    monkeypatch.setattr(paths, "MAX_STEPS", 2 * len(problem.edges))
    with pytest.raises(TooMuchWork):
        solve(replace(problem, directed=False))
    assert answer(problem).endswith("this takes its edges as one-way.")


def test_bounds(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(paths, "MAX_STEPS", 500)
    with pytest.raises(TooMuchWork, match="500 steps"):
        solve(grid(10, 1))
