"""Whole prompts in many wordings get the right answer, and a remark is set aside, understood or refused."""

import json
import re
from itertools import cycle
from pathlib import Path

import pytest

from headrace.routing.graphs import NotUnderstood, read_graph
from headrace_worker.tasks.graph import answer
from headrace_worker.tasks.paths import NegativeCycle, solve

ROADS = [("A", "B", 1), ("B", "C", 1), ("C", "D", 1), ("B", "D", 4), ("A", "C", 5), ("A", "D", 10)]
GRAPHS = [
    f"Roads: {', '.join('{}-{} {}'.format(*road) for road in ROADS)}.",
    " ".join("The road between {} and {} is {} km.".format(*road) for road in ROADS),
]
ASK = "Find the shortest path from A to D."


def sections(name):
    parts = re.split(r"(?m)^= (.*)\n", Path(__file__).with_name(name).read_text("utf-8"))
    return [(expected, text.rstrip("\n")) for expected, text in zip(parts[1::2], parts[2::2], strict=True)]


def outcome(prompt):
    try:
        problem = read_graph(prompt)
        weights = [weight for _, weight in solve(problem)]
    except NotUnderstood:
        return "refused"
    except NegativeCycle:
        return "cycle"
    return ("yes" if weights else "no") if problem.goal == "exists" else " ".join(weights) or "none"


def test_prompts():
    cases = sections("graph_prompts.txt")
    assert len(cases) > 50
    assert [(expected, outcome(prompt), prompt) for expected, prompt in cases if outcome(prompt) != expected] == []


@pytest.mark.parametrize(("expected", "remarks"), sections("graph_remarks.txt"), ids=lambda value: value[:12])
def test_remarks_wherever_they_stand(expected, remarks):
    prompts = [
        prompt
        for remark, graph in zip(remarks.split("\n"), cycle(GRAPHS))
        for prompt in (f"{remark}\n{graph}\n{ASK}", f"{graph}\n{remark}\n{ASK}", f"{graph} {ASK} {remark}")
    ]
    assert [prompt for prompt in prompts if outcome(prompt) != expected] == []


def test_what_was_set_aside_is_listed_within_bounds():
    assert read_graph(f"You are a courier. {GRAPHS[0]} {ASK} Avoid B. Thanks!").set_aside == (
        "You are a courier.",
        "Thanks!",
    )
    listed = read_graph(f"{'Hello there' + ', hello' * 50}! " * 30 + f"{GRAPHS[0]} {ASK}").set_aside
    assert (len(listed), max(map(len, listed))) == (20, 80)


def test_a_name_keeps_its_leading_zeros():
    text = answer(read_graph("007 -> 7: 1, 7 -> 070: 2, 007 -> 70: 1. Shortest path from 007 to 070?")).text
    assert text == "The shortest path from 007 to 070 is 007 -> 7 -> 070 with a total weight of 3."


SENT = {"edges": [[0, 1, 0.1], [1, 2, 0.2], [0, 2, 4]], "source": 0, "target": 2}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"k": 2}, {"paths": [[0, 1, 2], [0, 2]], "weights": [0.3, 4]}),
        ({"source": 2, "target": 0}, {"paths": [[2, 1, 0]], "weights": [0.3]}),
        ({"source": 2, "target": 0, "directed": True}, {"paths": [], "weights": [], "message": "no path"}),
        ({"avoid": [1]}, {"paths": [[0, 2]], "weights": [4]}),
        ({"avoid_edges": [[2, 1]]}, {"paths": [[0, 2]], "weights": [4]}),
        ({"max_hops": 1}, {"paths": [[0, 2]], "weights": [4]}),
        ({"target": 1, "via": 2}, {"paths": [[0, 2, 1]], "weights": [4.2]}),
        (
            {"nodes": ["x"], "target": "x", "goal": "exists"},
            {"paths": [], "weights": [], "message": "no path", "exists": False},
        ),
        (
            {"edges": [[0, "a"], ["a", 2], [0, "0"], ["0", 2]], "goal": "all_shortest"},
            {"paths": [[0, "0", 2], [0, "a", 2]], "weights": [2, 2]},
        ),
        ({"edges": [[0, 2, -1]]}, {"paths": [], "weights": [], "message": "negative cycle", "cycle": [0, 2, 0]}),
    ],
)
def test_json_is_answered_in_json(fields, expected):
    assert json.loads(answer(read_graph(json.dumps(SENT | fields))).text) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"k": 0}, r">= 1 - at `\$.k`"),
        ({"k": 2, "goal": "exists"}, "`k` cannot"),
        ({"source": 9}, "`source` names 9"),
        ({"via": [1, "x"]}, "`via` names 'x'"),
        ({"source": True}, r"\$.source"),
        ({"max_hop": 1}, "unknown field `max_hop`"),
        ({"edges": [[0, 2, 1, 1]]}, "at most length 3"),
        ({"edges": [[0, 2, 1], [0, 1]]}, r"edges\[1\]` needs a weight"),
        ({"edges": [[0, 2, 1e300]]}, "18 digits"),
        ({"edges": [[0, 2, "NaN"]]}, "18 digits"),
        ({"edges": [[0, 2]] * 20_001}, "20000"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    with pytest.raises(NotUnderstood, match=message):
        read_graph(json.dumps(SENT | fields))
