"""Checks a custom task's input against its card, and makes its jobs."""

import secrets

import msgspec

from headrace.messages import Sampling, encode
from headrace.registry import CustomOptions
from headrace.requests.builder import SEEDS, JobBuilder
from headrace.requests.errors import invalid
from headrace.requests.prompts import Prompt
from headrace.requests.request import CompletionRequest, Json
from headrace.requests.tasks import derived_seed
from headrace.schemas.check import mismatch
from headrace.settings.gateway import FOR_ROWS


def prepare_custom(builder: JobBuilder[CompletionRequest], prompt: Prompt) -> None:
    """Add a job for each choice. A prompt is an input that is a string. This blocks, so call it on a thread."""
    request, task = builder.request, prompt.task
    given = prompt.text if request.is_input else encode(prompt.text).decode()
    if reason := mismatch(task.input_schema or {}, given):
        what = "input" if request.is_input else f"prompt {prompt.number}"
        remedy = "" if request.is_input else "; send JSON as input"
        raise invalid(request.param("prompts"), f"{what} does not fit the {task.name} task: {reason}{remedy}")
    settings = builder.settings.model_dump(include=set(FOR_ROWS), exclude_defaults=True)
    options = CustomOptions(_defaults(request), settings)
    seed = secrets.randbelow(SEEDS) if request.seed is None else request.seed % SEEDS
    for choice in range(request.sampling.n):
        builder.add(task, given, sampling=Sampling(max_tokens=0, seed=derived_seed(seed, choice)), options=options)


def _defaults(request: CompletionRequest) -> Json:
    """The request's model and sampling fields, under the names that a call's body has for them."""
    fields: Json = msgspec.to_builtins(request.sampling) | {it: getattr(request.sampling, it) for it in request.given}
    fields |= {"n": None, "max_tokens": request.max_tokens, "temperature": request.temperature}
    fields |= {"logit_bias": request.logit_bias or None, "speculate": request.speculate, "model": request.model}
    return {name: value for name, value in fields.items() if value is not None}
