"""Turns a row into the request that answers it."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from headrace.catalog import TASKS
from headrace.routing.router import route
from headrace.tables.cells import as_plain, as_text, is_blank
from headrace.tables.table import PROMPT_COLUMNS, Row, Table
from headrace_cli.run.media import MediaColumns
from headrace_cli.run.options import SAMPLING, Options
from headrace_cli.run.template import Template, Unanswerable, find_column, listing

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TRANSCRIPTIONS = "/v1/audio/transcriptions"

_CONSTRAINTS = ("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice")
# An object with a prompt may set these. Its other keys are data, as every column of a table is.
_OWN_FIELDS = (
    *SAMPLING,
    *_CONSTRAINTS,
    *("max_completion_tokens", "ignore_eos", "logit_bias", "reasoning_effort", "chat_template_kwargs"),
    *("model", "tools", "tool_choice", "method", "samples", "refine"),
)
_NEVER_TEXT = {*SAMPLING, "max_completion_tokens", "samples", "ignore_eos", "refine"} - {"stop"}

Json = dict[str, Any]


class Request(NamedTuple):
    endpoint: str
    body: Json


class Bodies:
    """Refuses, when made, a table in which it can find no prompts."""

    def __init__(self, table: Table, options: Options) -> None:
        self._options, self._objects = options, table.kind == "json"
        self._media = MediaColumns(table, options)
        self._fill = None if options.template is None else Template(options.template, bool(options.media)).bind(table)
        self._constraint: Json | None = None
        if options.choices or options.schema is not None:
            self._constraint = {"choice": options.choices} if options.choices else {"json": options.schema}
        if self._fill or options.task == "transcription":
            return
        self._prompt, self._messages = find_column("prompt", table), find_column("messages", table)
        if not (self._prompt or self._messages or (self._objects and "dict" in table.types.get("body", ()))):
            first, names = next(table.rows()), [name for name in table.columns if name != "unread"]
            if not names:
                raise table.source.error(first.problem or "its objects are empty", first.line)
            example = max(names, key=lambda name: len(as_text(first.cells.get(name))))
            raise table.source.error(
                f"it has no column prompt or messages, only: {listing(table)}. "
                f'Say what to ask with --template, as in --template "Summarize: {{{example}}}"'
                + ". If its first row is a prompt too, give --no-header"
                * (len(names) == 1 and not self._objects)
            )

    def of(self, row: Row) -> Request:
        """Raises Unanswerable."""
        if row.problem:
            raise Unanswerable(row.problem)
        options = self._options
        if options.task == "transcription":
            model = {"model": options.model} if options.model and options.url else {}
            return Request(TRANSCRIPTIONS, options.sampling | model | {"file": self._media.only_recording(row)})
        if self._fill is None and self._objects and _is_batch_line(row):
            body = dict(row.cells["body"])  # which means what it would at OpenAI
            if row.cells.get("url", CHAT) not in (CHAT, COMPLETIONS):
                raise Unanswerable(f"its url is {row.cells['url']}, and must be {CHAT} or {COMPLETIONS}")
            if options.model and body.get("model") not in (None, "auto"):
                body["model"] = options.model
        else:
            body = {"prompt": self._fill(row)} if self._fill else self._given(row)
            if "prompt" in body and (self._fill or self._constraint or any(name in body for name in _CONSTRAINTS)):
                body = {"task": "chat", "temperature": 0} | body
            if options.model:
                body.pop("model", None)
        return self._with_flags(self._media.attached(body, row))

    def _given(self, row: Row) -> Json:
        body = {name: _setting(name, row.cells[name]) for name in _OWN_FIELDS if self._objects and name in row.cells}
        body = {name: value for name, value in body.items() if value not in (None, "")}
        if self._objects and as_text(row.cells.get("task")) in TASKS:  # data sets have a `task` of their own
            body["task"] = row.cells["task"]
        messages = self._messages.of(row) if self._messages else None
        prompt = self._prompt.of(row) if self._prompt else None
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) and is_blank(messages):
            messages = prompt
        if not is_blank(messages):
            try:
                return body | {"messages": json.loads(messages) if isinstance(messages, str) else as_plain(messages)}
            except ValueError as error:
                raise Unanswerable(f"its messages are not JSON: {error}") from error
        if is_blank(prompt):
            raise Unanswerable("it has no prompt")
        if isinstance(prompt, list):
            return body | {"prompt": as_plain(prompt)}
        return body | {"prompt": as_text(prompt) if self._objects else as_text(prompt).strip()}

    def _with_flags(self, body: Json) -> Request:
        options = self._options
        if "max_tokens" in options.sampling:
            body.pop("max_completion_tokens", None)
        body |= options.sampling
        if self._constraint:
            body = {name: value for name, value in body.items() if name not in _CONSTRAINTS}
            body["structured_outputs"] = self._constraint
        if options.task:
            body["task"] = options.task
        prompt = body.get("prompt")
        if body.get("task") == "chat" and isinstance(prompt, str):
            body.setdefault("messages", [{"role": "user", "content": body.pop("prompt")}])
        if options.model and options.url and body.get("model") in (None, "auto"):  # an own stack has no other model
            body["model"] = options.model
            if "messages" not in body and "task" not in body and isinstance(prompt, str):
                body["task"] = route(prompt).task  # the gateway routes no prompt that names a model
        return Request(CHAT if "messages" in body else COMPLETIONS, body)


def _setting(name: str, value: object) -> Any:
    """A data frame with a gap in a column writes 5 as 5.0, and the gap as NaN. What was a CSV has "5"."""
    if isinstance(value, str) and name in _NEVER_TEXT:
        with suppress(ValueError):
            value = json.loads(value.lower())
    return int(value) if isinstance(value, float) and value.is_integer() else as_plain(value)


def _is_batch_line(row: Row) -> bool:
    return isinstance(row.cells.get("body"), dict) and row.cells.keys().isdisjoint(PROMPT_COLUMNS)
