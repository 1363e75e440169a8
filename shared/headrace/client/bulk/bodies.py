"""Turns a row into the request that answers it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.client.batching import Json
from headrace.client.bulk.question import SAMPLING, Question
from headrace.client.bulk.template import Column, RowError, Template, find_column, listing
from headrace.client.parts import image, is_url, recording, video
from headrace.registry import text_tasks
from headrace.routing.router import route
from headrace.tables.cells import as_plain, as_text, is_blank
from headrace.tables.table import PROMPT_COLUMNS, Row, Table

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TRANSCRIPTIONS = "/v1/audio/transcriptions"

_CONSTRAINTS = ("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice")
# A JSON row may set these request fields. Its other keys, like every column of a CSV, are only data.
_OWN_FIELDS = (
    *SAMPLING,
    *_CONSTRAINTS,
    *("max_completion_tokens", "ignore_eos", "logit_bias", "reasoning_effort", "chat_template_kwargs"),
    *("model", "tools", "tool_choice", "method", "samples", "refine"),
)
_NEVER_TEXT = {*SAMPLING, "max_completion_tokens", "samples", "ignore_eos", "refine"} - {"stop"}

Request = tuple[str, Json]  # an endpoint, and the body to send there


class RequestBuilder:
    """Builds each row's request. Creating it raises InputError if the table has nothing to make prompts from."""

    def __init__(self, table: Table, question: Question) -> None:
        self._question, self._objects = question, table.kind == "json"
        self._media = MediaColumns(table, question)
        self._fill = (
            None if question.template is None else Template(question.template, bool(question.media)).bind(table)
        )
        self._constraint: Json | None = None
        if question.choices or question.schema is not None:
            self._constraint = {"choice": question.choices} if question.choices else {"json": question.schema}
        if self._fill or question.task == "transcription":
            return
        self._prompt, self._messages = find_column("prompt", table), find_column("messages", table)
        if not (self._prompt or self._messages or (self._objects and "dict" in table.types.get("body", ()))):
            first, names = next(table.rows()), [name for name in table.columns if name != "unread"]
            if not names:
                raise table.source.error(first.problem or "its objects are empty", first.line)
            example = max(names, key=lambda name: len(as_text(first.cells.get(name))))
            hint = f'Say what to ask with --template, as in --template "Summarize: {{{example}}}"'
            if len(names) == 1 and not self._objects:
                hint += ". If its first row is a prompt too, give --no-header"
            raise table.source.error(f"it has no column prompt or messages, only: {listing(table)}. {hint}")

    def build(self, row: Row) -> Request:
        """Return the request for a row, or raise RowError."""
        if row.problem:
            raise RowError(row.problem)
        question = self._question
        if question.task == "transcription":
            model = {"model": question.model} if question.model and question.remote else {}
            return TRANSCRIPTIONS, question.sampling | model | {"file": self._media.only_recording(row)}
        if is_line := self._fill is None and self._objects and _is_batch_line(row):
            body = dict(row.cells["body"])  # an OpenAI batch line is sent as it is, apart from the flags
            if row.cells.get("url", CHAT) not in (CHAT, COMPLETIONS):
                raise RowError(f"its url is {row.cells['url']}, and must be {CHAT} or {COMPLETIONS}")
            if question.model and body.get("model") not in (None, "auto"):
                body["model"] = question.model
        else:
            body = {"prompt": self._fill(row)} if self._fill else self._from_cells(row)
            is_chat = self._fill or self._constraint or question.system
            if "prompt" in body and (is_chat or any(name in body for name in _CONSTRAINTS)):
                body = {"task": "chat", "temperature": 0} | body
            if question.model:
                body.pop("model", None)
        endpoint, body = self._with_flags(self._media.attached(body, row))
        # Thinking would multiply the time of a run, and its output has no place for it.
        if endpoint == CHAT and not is_line:
            body.setdefault("reasoning_effort", "none")
        return endpoint, body

    def _from_cells(self, row: Row) -> Json:
        body = {name: _setting(name, row.cells[name]) for name in _OWN_FIELDS if self._objects and name in row.cells}
        body = {name: value for name, value in body.items() if value not in (None, "")}
        if self._objects and as_text(row.cells.get("task")) in text_tasks():  # data sets use `task` in other ways
            body["task"] = row.cells["task"]
        messages = self._messages.of(row) if self._messages else None
        prompt = self._prompt.of(row) if self._prompt else None
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) and is_blank(messages):
            messages = prompt
        if not is_blank(messages):
            try:
                return body | {"messages": json.loads(messages) if isinstance(messages, str) else as_plain(messages)}
            except ValueError as error:
                raise RowError(f"its messages are not JSON: {error}") from error
        if is_blank(prompt):
            raise RowError("it has no prompt")
        if isinstance(prompt, list):
            return body | {"prompt": as_plain(prompt)}
        return body | {"prompt": as_text(prompt) if self._objects else as_text(prompt).strip()}

    def _with_flags(self, body: Json) -> Request:
        question = self._question
        if "max_tokens" in question.sampling:
            body.pop("max_completion_tokens", None)
        body |= question.sampling
        if self._constraint:
            body = {name: value for name, value in body.items() if name not in _CONSTRAINTS}
            body["structured_outputs"] = self._constraint
        if question.confidence:
            body["confidence"] = True
        if question.task or question.needs_chat:
            body["task"] = question.task or "chat"
        prompt = body.get("prompt")
        if body.get("task") == "chat" and isinstance(prompt, str):
            body.setdefault("messages", [{"role": "user", "content": body.pop("prompt")}])
        if question.system:
            body["messages"] = _with_system(body.get("messages"), question.system)
        if question.model and question.remote and body.get("model") in (None, "auto"):
            body["model"] = question.model
            if "messages" not in body and "task" not in body and isinstance(prompt, str):
                body["task"] = route(prompt).task  # the gateway does not route a prompt that names a model
        return CHAT if "messages" in body else COMPLETIONS, body


def _with_system(messages: object, system: str) -> list[Any]:
    """Begin a chat with this system message, in place of its own."""
    if not isinstance(messages, list):
        raise RowError("it is neither one prompt nor a list of messages, so it cannot have a system message")
    has_own = bool(messages) and isinstance(messages[0], dict) and messages[0].get("role") in ("system", "developer")
    return [{"role": "system", "content": system}, *messages[has_own:]]


def _setting(name: str, value: object) -> Any:
    """Restore a setting's type: a data frame may write 5 as 5.0 and a gap as NaN, and a CSV turns 5 into "5"."""
    if isinstance(value, str) and name in _NEVER_TEXT:
        with suppress(ValueError):
            value = json.loads(value.lower())
    return int(value) if isinstance(value, float) and value.is_integer() else as_plain(value)


def _is_batch_line(row: Row) -> bool:
    return isinstance(row.cells.get("body"), dict) and row.cells.keys().isdisjoint(PROMPT_COLUMNS)


class MediaColumns:
    """Attaches the files that a row's --image, --video and --audio columns name."""

    def __init__(self, table: Table, question: Question) -> None:
        self._folder, self._detail = question.media_folder, question.detail
        self._columns: list[tuple[str, Column]] = []
        for kind, name in question.media:
            if (column := find_column(name, table)) is None:
                raise table.source.error(f"--{kind} names {name!r}, which is none of its columns: {listing(table)}")
            self._columns.append((kind, column))

    def attached(self, body: Json, row: Row) -> Json:
        """Turn the body into a chat whose last user message begins with the row's files."""
        if not self._columns:
            return body
        parts = self._parts(row)
        body = {"temperature": 0} | body | {"task": "chat"}
        prompt = body.pop("prompt", None)
        messages = body.get("messages") or [{"role": "user", "content": prompt}]
        turns = list(messages) if isinstance(messages, list) else []
        asking = [at for at, turn in enumerate(turns) if isinstance(turn, dict) and turn.get("role") == "user"]
        if not asking or not isinstance(content := turns[asking[-1]].get("content"), str | list):
            raise RowError("it has no user message for its files to go with")
        rest = [{"type": "text", "text": content}] if isinstance(content, str) else content
        turns[asking[-1]] = turns[asking[-1]] | {"content": parts + rest}
        return body | {"messages": turns}

    def only_recording(self, row: Row) -> str:
        """Return the row's one recording, in the form that a transcription's `file` takes."""
        part, *others = self._parts(row)
        if others:
            raise RowError(f"it names {1 + len(others)} recordings; give each a row of its own")
        return str(part["input_audio"]["data"])

    def _parts(self, row: Row) -> list[Json]:
        parts = [self._part(kind, name) for kind, column in self._columns for name in _names(column.of(row))]
        if not parts:
            raise RowError(f"it names no file in {' or '.join(it.spellings[0] for _, it in self._columns)}")
        return parts

    def _part(self, kind: str, name: str) -> Json:
        try:
            source = name if is_url(name) else self._path(name)
            if kind == "audio":
                return recording(source)
            return (image if kind == "image" else video)(source, detail=self._detail)
        except (OSError, ValueError) as error:
            raise RowError(f"cannot read {name[:200]}: {getattr(error, 'strerror', None) or error}") from error

    def _path(self, name: str) -> Path:
        """Find a file beside the table or in the current folder. Its path may have Windows's backslashes."""
        paths = [Path(spelling).expanduser() for spelling in (name, name.replace("\\", "/"))]
        places = [folder / path for path in paths for folder in (self._folder, Path())]
        if found := next((place for place in places if place.is_file()), None):
            return found
        raise RowError(f"there is no file {name[:200]}, beside the table or in the current folder")


def _names(cell: object) -> list[str]:
    """List the file names in a cell, without the quotes that Windows puts around a copied path."""
    return [as_text(it).strip().strip('"') for it in (cell if isinstance(cell, list) else [cell]) if not is_blank(it)]
