"""Checks a custom task's input against its card, and makes its jobs."""

import re
import secrets
from typing import Any

import msgspec

from headrace.messages import Sampling, encode
from headrace.registry import CustomOptions
from headrace.requests.builder import SEEDS, JobBuilder
from headrace.requests.errors import invalid
from headrace.requests.prompts import Prompt
from headrace.requests.request import CompletionRequest, Json
from headrace.requests.tasks import derived_seed
from headrace.schemas.check import mismatch
from headrace.schemas.dialects import with_subschemas
from headrace.settings.gateway import FOR_ROWS

# pydantic takes more than these formats' RFCs allow, such as a time with no zone. So only their outline is checked.
_OUTLINES = {
    "date-time": r"^\d{4}-\d\d-\d\d",
    "time": r"^\d\d:\d\d",
    "duration": r"^[-+]?[P\d]",
    "uri": "^[^:/]+:",
    "email": "@",
}
_CHARACTER_CLASS = re.compile(r"\\[dwb]", re.IGNORECASE)


def prepare_custom(builder: JobBuilder[CompletionRequest], prompt: Prompt) -> None:
    """Add a job for each choice. A prompt is an input that is a string. This blocks, so call it on a thread."""
    request, task = builder.request, prompt.task
    given = prompt.text if request.is_input else encode(prompt.text).decode()
    if reason := mismatch(_as_pydantic_reads(task.input_schema or {}), given):
        what = "input" if request.is_input else f"prompt {prompt.number}"
        remedy = "" if request.is_input else "; send JSON as input"
        raise invalid(request.param("prompts"), f"{what} does not fit the {task.name} task: {reason}{remedy}")
    settings = builder.settings.model_dump(include=set(FOR_ROWS), exclude_defaults=True)
    options = CustomOptions(_defaults(request), settings)
    seed = secrets.randbelow(SEEDS) if request.seed is None else request.seed % SEEDS
    for choice in range(request.sampling.n):
        builder.add(task, given, sampling=Sampling(max_tokens=0, seed=derived_seed(seed, choice)), options=options)


def _as_pydantic_reads(schema: Any) -> Any:
    """Loosen a schema where JSON Schema is stricter than the type that it came from. The worker checks the rest."""
    if not isinstance(schema, dict):
        return schema
    loose = with_subschemas(schema, _as_pydantic_reads)
    if "$defs" in schema:
        loose["$defs"] = {name: _as_pydantic_reads(it) for name, it in schema["$defs"].items()}
    if _CHARACTER_CLASS.search(pattern := schema.get("pattern", "")):
        loose["pattern"] = rf"(?:{pattern})|[^\x00-\x7f]"  # pydantic's letters and digits are those of every script
    elif not pattern and schema.get("format") in _OUTLINES:
        loose["pattern"] = _OUTLINES[loose.pop("format")]
    return loose


def _defaults(request: CompletionRequest) -> Json:
    """The request's model and sampling fields, under the names that a call's body has for them."""
    fields: Json = msgspec.to_builtins(request.sampling) | {it: getattr(request.sampling, it) for it in request.given}
    fields |= {"n": None, "max_tokens": request.max_tokens, "temperature": request.temperature}
    fields |= {"logit_bias": request.logit_bias or None, "speculate": request.speculate, "model": request.model}
    return {name: value for name, value in fields.items() if value is not None}
