"""Choose the task that answers a prompt."""

import re
from dataclasses import dataclass

from headrace.routing.graphs import NotUnderstood, read_graph
from headrace.routing.questions import MAX_OPTIONS, read_question

ROUTED_TASKS = ("graph", "mmlu", "infobench")  # in the order in which they are offered a prompt
_LABEL = re.compile(rf"\s*+({'|'.join(ROUTED_TASKS)})[ \t]*+:\s*+(?=\S)", re.IGNORECASE | re.ASCII)


class Unroutable(ValueError):
    """The task that was asked for cannot take the prompt."""


@dataclass(frozen=True, slots=True)
class Routed:
    task: str
    prompt: str


def _unsupported_reason(task: str, prompt: str) -> str | None:
    if task == "graph":
        try:
            read_graph(prompt)
        except NotUnderstood as error:
            return str(error)
    if task == "mmlu" and read_question(prompt) is None:
        return f"found no question that ends with 2 to {MAX_OPTIONS} options, such as 'A. ...' and 'B. ...'"
    return None


def route(prompt: str, task: str | None = None) -> Routed:
    """Choose the task for `prompt`, and strip a label like "graph:". Raises Unroutable if a given `task` cannot."""
    label = _LABEL.match(prompt)
    text = prompt[label.end() :] if label else prompt
    if task is None:
        labelled = label[1].lower() if label else None
        candidates = sorted(ROUTED_TASKS, key=lambda candidate: candidate != labelled)
    else:
        candidates = [candidate for candidate in ROUTED_TASKS if candidate == task]
    reason: str | None = f"the routed tasks are {', '.join(ROUTED_TASKS)}"
    for candidate in candidates:
        if (reason := _unsupported_reason(candidate, text)) is None:
            return Routed(candidate, text)
    raise Unroutable(f"task {task!r} cannot take this prompt: {reason}")
