import pytest

from headrace.routing.router import Routed, Unroutable, route

GRAPH = "0->1 (2), 1->2 (3). Shortest path from 0 to 2?"
QUESTION = "Which is a fruit?\nA. pear\nB. leek"
OPEN = "explain what a graph is"


@pytest.mark.parametrize(
    ("label", "text", "task"),
    [
        ("", GRAPH, "graph"),
        ("", QUESTION, "mmlu"),
        ("", OPEN, "infobench"),
        ("", f"{GRAPH} Keep off node 1.", "graph"),
        ("", f"{GRAPH} Node 1 is haunted.", "infobench"),
        ("", '{"edges": [[0, 1, 4]], "source": 0, "target": 1}', "graph"),
        ("", '{"edges": "sharp"}', "infobench"),
        ("Graph: ", GRAPH, "graph"),
        ("graph:", OPEN, "infobench"),
        ("GRAPH:\n", QUESTION, "mmlu"),
        (" mmlu: ", GRAPH, "graph"),
        ("InfoBench: ", GRAPH, "infobench"),
        ("", "Graph:", "infobench"),
    ],
)
def test_automatic(label: str, text: str, task: str) -> None:
    routed = route(label + text)
    assert (routed.task, routed.prompt) == (task, text)


def test_a_forced_task_beats_the_label() -> None:
    assert route(f"Graph: {GRAPH}", "infobench") == Routed("infobench", GRAPH)


@pytest.mark.parametrize(
    ("prompt", "task", "message"),
    [(f"{GRAPH} Node 1 is haunted.", "graph", "haunted"), (OPEN, "mmlu", "2 to 26 options"), (OPEN, "poem", "poem")],
)
def test_a_forced_task_says_what_it_cannot_take(prompt: str, task: str, message: str) -> None:
    with pytest.raises(Unroutable, match=message):
        route(prompt, task)
