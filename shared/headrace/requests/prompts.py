"""Chooses the task for each prompt of a completion."""

from collections.abc import Mapping
from typing import NamedTuple

from headrace.messages import TaskCard
from headrace.registry import TASKS, Task, text_tasks
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.request import CompletionRequest
from headrace.routing.router import ROUTED_TASKS, Unroutable, route


class Prompt(NamedTuple):
    """What a task's `prepare` makes jobs for. A conversation has no text here: it is in the request."""

    task: Task
    number: int = 0  # its place among the request's prompts
    text: str = ""
    tokens: list[int] | None = None  # in place of the text, for a task that takes token ids


def text_task(name: str, custom: Mapping[str, TaskCard]) -> Task:
    """Find a built-in task that a completion can name, or a custom one."""
    if name in text_tasks():
        return TASKS[name]
    if card := custom.get(name):
        return Task(
            name,
            version=card.version,
            run="",  # only the workers that published its card know where it is
            prepare="headrace.requests.custom:prepare_custom",
            needs=None,
            takes=("input",),
            input_schema=card.input_schema,
        )
    raise invalid("task", f"task is {shown(name)}; choose among {', '.join([*text_tasks(), *sorted(custom)])}")


def prompts_of(request: CompletionRequest, max_choices: int, custom: Mapping[str, TaskCard]) -> list[Prompt]:
    """The prompts, each with the task that the request names. Text is routed if it names no task and no model."""
    contents, n, param = request.prompts, request.sampling.n, request.param("prompts")
    are_ids = not isinstance(contents[0], str)
    name = request.task
    if name is None and (are_ids or request.model not in (None, "", "auto")):
        name = "completion"
    task = None if name is None else text_task(name, custom)
    if len(contents) * n > max_choices:
        message = f"{len(contents)} prompts with n = {n} make {len(contents) * n} choices"
        raise invalid(param, f"{message}, and the limit is {max_choices}; send them in several requests")
    for number, content in enumerate(contents):
        if not content:
            raise invalid(param, f"prompt {number} is empty, and so has no tokens")
    if task and are_ids and "token_ids" not in task.takes:
        raise invalid(param, f"the task {name} takes text, but the prompt is token ids")
    if task and request.is_input and "input" not in task.takes:
        raise invalid(param, f"the task {name} takes a prompt, and no input")
    if not (task and task.verbatim) and (field := _needs_verbatim(request)):
        which = "the routed tasks" if name in (None, *ROUTED_TASKS) else f"the task {name}"
        raise unsupported(field, f'by {which}; name a model and no task, or send "task": "completion"')

    if task and name not in ROUTED_TASKS:
        return [
            Prompt(task, number, text=content) if isinstance(content, str) else Prompt(task, number, tokens=content)
            for number, content in enumerate(contents)
        ]
    prompts = []
    for number, content in enumerate(contents):
        try:
            routed = route(str(content), name)
        except Unroutable as error:
            raise invalid(param, f"prompt {number}: {error}", "prompt_not_understood") from None
        prompts.append(Prompt(TASKS[routed.task], number, routed.prompt))
    return prompts


def _needs_verbatim(request: CompletionRequest) -> str | None:
    """The first field, if any, that only makes sense when the answer is the model's own output."""
    if request.sampling.logprobs is not None:
        return request.param("logprobs")
    if request.echo:
        return request.param("echo")
    return request.format.param if request.format else None
