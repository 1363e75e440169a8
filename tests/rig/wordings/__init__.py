"""Graph questions in many wordings, from a seed, each with its right answer.

The wordings were written without sight of the reader, and the answers owe nothing to the solver.
"""

from dataclasses import replace
from random import Random

from rig.wordings.notations import Graph, random_graph, written
from rig.wordings.questions import Draw, random_question

_ROLES = (
    "You are a helpful assistant.",
    "You are an expert in graph theory.",
    "Act as a route planner for a delivery company.",
    "You're a teaching assistant on an algorithms course.",
    "As a network engineer, you often get questions like this.",
    "Imagine that you work in the control room of a transport firm.",
    "I'm revising for an exam and got stuck on this exercise.",
    "My manager asked me about this and I don't know where to begin.",
    "This came up in a job interview yesterday.",
)
_DEFINITIONS = (
    "A path is a sequence of nodes in which consecutive nodes are joined by an edge.",
    "The length of a path is the sum of the weights of its edges.",
    "A graph consists of nodes and the edges that connect them.",
    "Recall that a shortest path is one whose total weight is as small as possible.",
    "This is a classic problem in computer science.",
    "In this task you will be shown a graph and asked a question about it.",
    "Read the description carefully before you answer.",
)
_GREETINGS = ("Hi!", "Hello there.", "Quick question.", "Hey, could you help me out?", "Good morning.", "Sorry to ask!")
_THANKS = ("Thanks!", "Thank you in advance.", "Any help is appreciated.", "Cheers", "Much obliged.")
_REPLIES = (
    "Think step by step.",
    "Show your work.",
    "Keep your answer brief.",
    "Please double-check your result.",
    "No explanation is needed.",
    "Do not write any code.",
    "Put the final answer on the last line.",
    "Answer in plain text.",
)
_PATH_REPLIES = (
    "Give the path and its total.",
    "List the nodes in order.",
    "If there is no path, say so.",
    "You may use any algorithm you like.",
    'Respond in JSON with the keys "path" and "weight".',
    "Return only valid JSON, with no commentary.",
    "Submit your result by calling submit_paths.",
)
_YES_NO_REPLIES = ("Answer yes or no.", "Reply with Yes or No.", "A simple yes/no will do.")
# Each has the label before the graph, the label before the question, and the slot for the answer.
_LABELS = (
    ("", "Q: ", "\nA:"),
    ("", "Question: ", "\nAnswer:"),
    ("Problem:\n", "", "\nSolution:"),
    ("### Graph\n", "\n### Question\n", "\n\n### Answer"),
    ("**Input**\n", "**Task:** ", ""),
    ("", "Q: ", "\nA: Let's think step by step."),
    ("Exercise 4\n", "", ""),
)


def _worked_example(random: Random, notation_seed: float, like: Graph) -> str:
    """A solved question about another graph, written in the same way and often with the same names."""
    graph = replace(random_graph(random, like.setting, like.directed, like.weighted), titled=like.titled)
    draw = Draw(random, graph, *graph.edges[0][:2])
    weight, path = draw.paths[0]
    solution = draw.say("The {best} path is {p}, with a {total} of {w}.", "{p} ({w})", p=" -> ".join(path), w=weight)
    return f"{written(Random(notation_seed), graph)[1]}\nQ: {draw.ask()}\nA: {solution}"


def _framed(random: Random, draw: Draw, question: str, replies: tuple[str, ...]) -> tuple[str, str]:
    def perhaps(chance: float, sentences: tuple[str, ...]) -> list[str]:
        return [random.choice(sentences)] if random.random() < chance else []

    notation_seed = random.random()
    notation, graph = written(Random(notation_seed), draw.graph)
    lead = " ".join(perhaps(0.15, _GREETINGS) + perhaps(0.3, _ROLES) + perhaps(0.25, _DEFINITIONS))
    question = " ".join([question, *perhaps(0.25, replies), *perhaps(0.25, _REPLIES)])
    gap = random.choice(["\n", "\n\n"])
    [layout] = random.choices(["plain", "question first", "labelled", "example"], [9, 3, 6, 2])
    if layout == "labelled":
        before, between, slot = random.choice(_LABELS)
        body = f"{before}{graph}\n{between}{question}{slot}"
    elif layout == "example":
        first, second = random.choice([("", ""), ("Example:\n", "Now your turn:\n"), ("Example 1\n", "Problem\n")])
        body = f"{first}{_worked_example(random, notation_seed, draw.graph)}\n\n{second}{graph}\nQ: {question}\nA:"
    else:
        body = gap.join([*([graph, question] if layout == "plain" else [question, graph]), *perhaps(0.2, _THANKS)])
    return notation, f"{lead}{gap}{body}" if lead else body


def wording(seed: int) -> dict[str, object]:
    """A prompt and its right answer, as a row for `rig.wordings.marking.mark`."""
    random = Random(seed)
    draw, question, gold = random_question(random)
    replies = {
        "reachable": _YES_NO_REPLIES,
        "several": _PATH_REPLIES[1:4] + _PATH_REPLIES[5:],
        "all_shortest": _PATH_REPLIES[1:4] + _PATH_REPLIES[5:],
        "other_question": _REPLIES,
    }.get(gold["question"], _PATH_REPLIES)
    notation, prompt = _framed(random, draw, question, replies)
    return {"prompt": prompt, "notation": notation} | gold
