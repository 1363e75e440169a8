"""The command line."""

import codecs
import json
import math
import os
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from headrace.catalog import TASKS
from headrace.client.parts import Detail
from headrace.tables.errors import InputError, needs_extra
from headrace.tables.table import PROMPT_COLUMNS
from headrace_cli.arguments import positive
from headrace_cli.run.template import Template


@dataclass(frozen=True)
class Options:
    file: Path
    output: Path
    template: str | None
    media: list[tuple[str, str]]  # each column of files, behind its flag
    detail: Detail | None
    choices: list[str] | None
    schema: dict[str, Any] | None
    task: str | None
    model: str | None
    sampling: dict[str, Any]
    limit: int | None
    retry_failed: bool
    overwrite: bool
    excel: bool
    sheet: str | None
    encoding: str | None
    no_header: bool
    url: str | None
    api_key: str | None
    stack: dict[str, Any]  # the settings of the run's own stack

    @property
    def wanted(self) -> Sequence[str] | None:
        files = [column for _, column in self.media]
        if self.template is None:
            return [*PROMPT_COLUMNS, *files] if files else None
        return [*Template(self.template, may_be_fixed=bool(files)).names, *files]


def _number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number such as 0.5")


def _choices(text: str) -> list[str]:
    choices = _json(text) if text.lstrip().startswith('["') else [each.strip() for each in text.split(",")]
    if not all(isinstance(each, str) for each in choices) or len(set(choices) - {""}) < 2:
        raise ArgumentTypeError(f"{text!r} is not two or more answers, separated by commas")
    return list(dict.fromkeys(filter(None, choices)))


def _schema(text: str) -> dict[str, Any]:
    try:
        schema = _json(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except OSError as error:
        raise ArgumentTypeError(f"cannot read {text}: {error.strerror}") from error
    if not isinstance(schema, dict):
        raise ArgumentTypeError("a JSON Schema is an object")
    return schema


def _json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ArgumentTypeError(f"it is not JSON: {error}") from error


def _of_kind(kind: str) -> Callable[[str], tuple[str, str]]:
    return lambda column: (kind, column)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ArgumentTypeError(f"there is no encoding {name!r}") from error
    return codecs.lookup(name).name


SAMPLING: dict[str, Callable[[str], object]] = {
    "max_tokens": positive,
    "temperature": _number,
    "top_p": _number,
    "top_k": int,
    "min_p": _number,
    "presence_penalty": _number,
    "frequency_penalty": _number,
    "repetition_penalty": _number,
    "seed": int,
    "stop": str,
}
_EFFORTS = ("none", "low", "medium", "high")


def parse(parser: ArgumentParser, arguments: Sequence[str]) -> Options:
    _describe(parser)
    given, unknown = parser.parse_known_args(arguments)
    url, settings = given.url or os.environ.get("HEADRACE_URL"), []
    if url and unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)} (with --url, the server has its own settings)")
    if not url:
        with needs_extra("serve", "without --url, the run starts its own stack, which"):
            from headrace_cli.run import stack
        settings = stack.add_flags(parser)
    values = vars(parser.parse_args(arguments))

    def chosen(names: Sequence[str]) -> dict[str, Any]:
        return {name: values[name] for name in names if values[name] is not None}

    if (values["choices"] or values["schema"] is not None) and values["task"] not in (None, "chat", "completion"):
        raise InputError(f"--task {values['task']} gives answers of its own form; leave out --choices and --schema")
    if values["task"] == "transcription":
        if [kind for kind, _ in values["media"]] != ["audio"] or values["template"] is not None:
            raise InputError("--task transcription takes one --audio COLUMN, and no other media or template")
    elif values["media"] and values["task"] not in (None, "chat"):
        raise InputError(f"--task {values['task']} takes only text; leave it out, or --{values['media'][0][0]}")
    values |= {"url": url, "sampling": chosen([*SAMPLING, "reasoning_effort"]), "stack": chosen(settings)}
    return Options(**{each.name: values[each.name] for each in fields(Options)})


def _describe(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE -o OUT [flags]"
    parser.epilog = (
        "Without --url the run starts its own stack, and takes the flags of `headrace worker`, such as --threads. "
        "After Ctrl-C or a crash, the same command carries on."
    )
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="CSV, TSV, xlsx, Parquet, JSONL, a JSON array, or a prompt to a line.")
    add("-o", "--output", type=Path, metavar="OUT", required=True, help=".csv, .tsv, .xlsx, .parquet, .jsonl or .json.")
    add("--limit", type=positive, metavar="N", help="Preview the first N rows. The full run reuses their answers.")
    add("--retry-failed", action="store_true", help="Run the rows that failed again, and only those.")
    add("--overwrite", action="store_true", help="Replace OUT, and discard answers that other settings gave.")
    add("--excel", action="store_true", help="Write a CSV as Excel needs it: with a BOM, and the input's semicolons.")
    add("--url", help="A gateway to use. Default: HEADRACE_URL, or else a stack of the run's own.")
    add("--api-key", metavar="KEY", help="Default: HEADRACE_API_KEY, which other users cannot see.")

    group = parser.add_argument_group("for every row")
    add, constraint = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--template", metavar="TEXT", help='Builds the prompt from columns: "Classify: {text}".')
    for kind in ("image", "video", "audio"):
        about = f"A column of {kind} files' paths, to put before the prompt. It can be given several times."
        add(f"--{kind}", dest="media", action="append", default=[], type=_of_kind(kind), metavar="COLUMN", help=about)
    add("--detail", choices=("low", "high"), help="low shows each picture whole and small, which is much faster.")
    constraint("--choices", type=_choices, metavar="A,B,C", help="The answer is one of these.")
    constraint("--schema", type=_schema, metavar="JSON|PATH", help="The answer is JSON that fits this schema.")
    add(
        "--task",
        choices=[*TASKS, "transcription"],
        help="Default: chat with a template or a constraint, and otherwise routed.",
    )
    add("--model", metavar="NAME", help="Default: the server's.")
    add("--reasoning-effort", choices=_EFFORTS, help="none stops a reasoning model from thinking first.")

    add = parser.add_argument_group("sampling, as in the HTTP API").add_argument
    for name, read in SAMPLING.items():
        placeholder = "NUMBER" if read is _number else "TEXT" if read is str else "N"
        add(f"--{name.replace('_', '-')}", type=read, metavar=placeholder, action="append" if read is str else "store")

    add = parser.add_argument_group("reading, where the file leaves a doubt").add_argument
    add("--sheet", metavar="NAME", help="The workbook's sheet. Default: the one with the columns.")
    add("--encoding", type=_encoding, metavar="NAME", help="Default: UTF-8, -16, -32 or Windows-1252, by its bytes.")
    add("--no-header", action="store_true", help="The first row is data. The columns are column_1, column_2, ...")
