import json
import random
from dataclasses import replace
from itertools import pairwise, permutations
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.routing.graphs import GraphProblem, read_graph
from headrace_worker.tasks import paths
from headrace_worker.tasks.graph import answer, run
from headrace_worker.tasks.paths import NegativeCycle, TooMuchWork, solve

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


def random_problem(chance: random.Random) -> GraphProblem:
    lowest = chance.choice([0, 0, 0, -1, -2])
    edges = [(*chance.sample(range(7), 2), chance.randint(lowest, 4)) for _ in range(chance.randint(6, 22))]
    goal = chance.choice(["shortest", "shortest", "all_shortest", "exists"])
    return GraphProblem(
        tuple(edges),
        directed=lowest < 0 or chance.random() < 0.5,
        source=0,
        target=1,
        count=chance.choice([1, 3, 20]) if goal == "shortest" else 1,
        goal=goal,
        avoid=frozenset(chance.sample(range(1, 7), chance.choice([0, 0, 1]))),
        avoid_edges=frozenset(edge[:2] for edge in chance.sample(edges, chance.choice([0, 2]))),
        via=frozenset(chance.sample(range(7), chance.choice([0, 0, 1, 1, 2, 3]))),
        max_hops=chance.choice([None, None, None, 0, 2, 3, 4]),
    )


def open_arcs(problem: GraphProblem) -> dict[tuple[int, int], int]:
    turns = [1] if problem.directed else [1, -1]
    closed = {arc[::turn] for arc in problem.avoid_edges for turn in turns}
    arcs = {(u, v)[::turn]: w for u, v, w in sorted(problem.edges, key=lambda edge: -edge[2]) for turn in turns}
    return {arc: w for arc, w in arcs.items() if arc not in closed and problem.avoid.isdisjoint(arc)}


def test_conditions_and_negative_weights_against_brute_force() -> None:
    chance, cycles, answered = random.Random(0), 0, 0
    candidates = [[0, *middle, 1] for size in range(6) for middle in permutations(range(2, 7), size)]
    for problem in (random_problem(chance) for _ in range(1000)):
        arcs, most = open_arcs(problem), 9 if problem.max_hops is None else problem.max_hops
        allowed = [p for p in candidates if all(arc in arcs for arc in pairwise(p)) and problem.via <= set(p)]
        ranked = sorted((sum(arcs[arc] for arc in pairwise(p)), p) for p in allowed if len(p) <= most + 1)
        try:
            found = [(int(weight), path) for path, weight in solve(problem)]
        except NegativeCycle as error:
            assert sum(arcs[arc] for arc in pairwise(error.cycle)) < 0 and error.cycle[0] == error.cycle[-1]
            cycles += 1
            continue
        answered += bool(found)
        if problem.goal == "exists":
            assert bool(found) == bool(ranked) and all(it in ranked for it in found), problem
        elif problem.goal == "all_shortest":
            assert found == [it for it in ranked if it[0] == ranked[0][0]], problem
        else:
            assert found == ranked[: problem.count], problem
    assert cycles > 10 and answered > 300


def test_a_negative_cycle_counts_only_on_the_way() -> None:
    edges = "A -> B: 1, B -> C: -3, C -> B: 1, C -> D: 1, A -> E: -2."
    assert answer(read_graph(f"{edges} Shortest path from A to D?")).text == (
        "No route from A to D is the shortest, because the negative cycle B -> C -> B lies on the way."
    )
    assert answer(read_graph(f"{edges} Shortest path from A to E?")).text.endswith("A -> E with a total weight of -2.")


def test_a_waypoint_at_a_dead_end_is_settled_without_listing_paths() -> None:
    problem = grid(12, 1)
    problem = replace(problem, edges=(*problem.edges, (77, "pier", 1)), via=frozenset({"pier"}), count=1)
    first, second = answer(problem).text.split("\n")
    assert first == "There is no path from node 0 to node 143 (via pier)."
    assert "77 -> pier -> 77" in second and second.endswith("comes to 24.")


def test_too_many_shortest_paths_are_cut_short() -> None:
    lines = answer(replace(grid(10, 1), goal="all_shortest", count=1)).text.split("\n")
    assert (len(lines), lines[-1]) == (102, "More than 100 paths are equally short, and these are the first.")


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
        ("Is there a path from A to C?", "Yes, there is a path from A to C: A -> C."),
        ("Can C reach A?", "No, there is no path from C to A."),
        (
            "Shortest path from A to C, avoiding B, in at most 1 hop?",
            "The shortest path from A to C (avoiding B, in at most 1 hop) is A -> C with a total weight of 4.",
        ),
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
    assert answer(read_graph(f"{EDGES} {question}")).text == expected


def test_no_path_in_every_form() -> None:
    problem = read_graph(f"{EDGES} Shortest path from C to A?")
    assert json.loads(answer(replace(problem, form="json")).text) == {"paths": [], "weights": [], "message": "no path"}
    call = answer(replace(problem, form="call")).text
    assert call == "There is no path from C to A.\nsubmit_paths(paths=[], weights=[])"


def test_an_assumed_direction_is_mentioned_where_it_matters() -> None:
    assert "two-way" in answer(read_graph("(0, 1, 2), (1, 2, 2). Shortest path from 2 to 0?")).text
    assert "two-way" not in answer(read_graph("(0, 1, 2), (1, 2, 2). Shortest path from 0 to 2?")).text


def test_an_answer_stands_where_only_the_other_direction_is_too_much_work(monkeypatch: pytest.MonkeyPatch) -> None:
    problem = replace(grid(10, 1), directed=True, direction_assumed=True, count=1)
    monkeypatch.setattr(paths, "MAX_STEPS", 2 * len(problem.edges))
    with pytest.raises(TooMuchWork):
        solve(replace(problem, directed=False))
    assert answer(problem).text.endswith("this takes its edges as one-way.")


@pytest.mark.parametrize("conditions", [{}, {"via": frozenset({55})}, {"max_hops": 30}])
def test_bounds(monkeypatch: pytest.MonkeyPatch, conditions: dict) -> None:
    monkeypatch.setattr(paths, "MAX_STEPS", 500)
    with pytest.raises(TooMuchWork, match="500 steps"):
        solve(replace(grid(10, 1), **conditions))


@pytest.mark.parametrize(("ends", "noted"), [("2 to 0", True), ("0 to 2", False)])
async def test_a_choice_in_json_notes_an_assumed_direction_where_it_matters(ends: str, noted: bool) -> None:
    job = SimpleNamespace(text=f"(0, 1, 2), (1, 2, 2). Shortest path from {ends}? Answer in JSON.", first_choice=0)
    [choice] = (await run(job)).choices
    assert json.loads(choice.text)["weights"] == [4]
    assert ("two-way" in choice.details.get("note", "")) == noted
