"""Splits a completion's body into prompts, and finds each one's task."""

from dataclasses import dataclass
from typing import Any

from headrace.protocols.openai.bodies import CompletionBody
from headrace.requests.errors import invalid, unsupported
from headrace.requests.grammar import format_of
from headrace.routing.router import ROUTED_TASKS, Unroutable, route
from headrace.settings.gateway import GatewaySettings

PLAIN_TASKS = ("completion", "chat")


@dataclass(frozen=True, slots=True)
class Prompt:
    task: str
    content: str | list[int]


def prompts_of(body: CompletionBody, settings: GatewaySettings) -> list[Prompt]:
    contents = _contents(body.prompt)
    n = body.n or 1
    if len(contents) * n > settings.max_choices:
        message = f"{len(contents)} prompts with n = {n} make {len(contents) * n} choices"
        raise invalid("prompt", f"{message}, and the limit is {settings.max_choices}; send them in several requests")
    if body.best_of is not None and body.best_of not in (1, n):
        raise unsupported("best_of", "unless it equals n; ask for n choices with logprobs, and pick among them")
    for index, content in enumerate(contents):
        if not content:
            raise invalid("prompt", f"prompt {index} is empty, and so has no tokens")

    ids = not isinstance(contents[0], str)
    if ids and body.task not in (None, "completion"):
        raise invalid("prompt", f"the task {body.task} takes text, but the prompt is token ids")
    if body.task in PLAIN_TASKS or (body.task is None and (ids or body.model not in (None, "", "auto"))):
        return [Prompt(body.task or "completion", content) for content in contents]

    format = format_of(body)
    plain_only = "logprobs" if body.logprobs is not None else "echo" if body.echo else format and format.param
    if plain_only:
        raise unsupported(plain_only, 'by the routed tasks; name a model and no task, or send "task": "completion"')
    if body.task and body.task not in ROUTED_TASKS:
        return [Prompt(body.task, content) for content in contents]
    prompts = []
    for index, content in enumerate(contents):
        try:
            routed = route(content, body.task)
        except Unroutable as error:
            raise invalid("prompt", f"prompt {index}: {error}", "prompt_not_understood") from None
        prompts.append(Prompt(routed.task, routed.prompt))
    return prompts


def _contents(prompt: str | list[Any]) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if len(kinds) > 1:
        raise invalid("prompt", "prompt mixes kinds; send strings, token ids, or lists of token ids")
    return [prompt] if kinds == {int} else prompt
