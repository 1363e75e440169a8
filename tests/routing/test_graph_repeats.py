"""Reading a run of edges in bulk gives what reading every token gives."""

import random

import pytest

from headrace.routing.graphs import NotUnderstood, read_graph, reader

WORDINGS = [
    "an edge between node {a} and node {b} with weight {w},\n",
    "There is a road from city {a} to city {b} that costs {w}. ",
    "It takes {w} minutes to get from {a} to {b}.\n",
    "({a}, {b}, {w}), ",
    "{a} <- {b} ({w}km)\n",
    "{a} <-> {b}: {w}; ",
    "{a} -{w}-> {b}\n",
    "{a} {b} {w}\n",
    "{a}-{b}, ",
    "Node {a} is connected to node {b}.\n",
    '{{"weight": {w}, "to": {b}, "from": {a}}},\n',
]
TRICKY = [
    "{a} -> {b} -> {w}\n",
    "{a}: {b}, {w}\n",
    "{w}. {a} -> {b}\n",
    "{a},{b},{w}\n",
    "a one-way road from {a} to {b}. ",
]
OPENINGS = [
    "",
    "In an undirected graph, the nodes are numbered from 0 to 5, and the edges are:\n",
    "A directed graph with 7 edges:\n",
    "weight,target,source\n",
    "9 -> 1: 4\n",
    "A -> 1: 4\n",
    "Nodes 0 to 2.\n",
    "Avoid these:\n",
]
QUESTIONS = ["Find the shortest path from 0 to 3.", "What are the 2 cheapest routes from town 0 to town 3? Use JSON."]


def written(wording, edges, chance):
    weights = [0, 1, 2, 12, 2.5] if chance.random() < 0.3 else [1, 2, 300]
    ends = [(0, 3), *(chance.sample(range(6), 2) for _ in range(edges - 1))]
    return "".join(wording.format(a=a, b=b, w=chance.choice(weights)) for a, b in ends)


def outcome(prompt):
    try:
        return read_graph(prompt)
    except NotUnderstood as error:
        return str(error)


@pytest.mark.parametrize("wording", WORDINGS + TRICKY)
def test_the_short_cut_changes_no_reading_and_no_refusal(wording, monkeypatch):
    chance, prompts = random.Random(wording), []
    for opening in OPENINGS:
        for question in QUESTIONS:
            graph = opening + written(wording, chance.choice([5, 7, 12]), chance)
            prompts += [f"{graph}\n{question}", f"{question}\n{graph}"]
    quick = list(map(outcome, prompts))
    monkeypatch.setattr(reader, "find_repeats", lambda text: None)
    assert quick == list(map(outcome, prompts))


@pytest.mark.parametrize("wording", WORDINGS)
def test_a_long_run_is_not_read_token_by_token(wording, monkeypatch):
    split, lengths = reader.split_sentences, []
    monkeypatch.setattr(reader, "split_sentences", lambda text: lengths.append(len(text)) or split(text))
    problem = read_graph(f"Edges:\n{written(wording, 200, random.Random(0))}\n{QUESTIONS[0]}")
    assert len(problem.edges) == 200
    assert max(lengths, default=0) < 300
