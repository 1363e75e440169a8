"""The flags of `headrace run`."""

import json
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from headrace.client.parts import Detail
from headrace.registry import text_tasks
from headrace.tables.errors import InputError
from headrace.tables.table import PROMPT_COLUMNS, InputFile
from headrace_cli.arguments import encoding, flag, number, positive
from headrace_cli.run.template import Template


class Options(Namespace):
    file: Path
    output: Path
    template: str | None
    embed: str | None  # a column, or a template
    dimensions: int | None
    prompt_name: str | None
    truncate: bool
    media: list[tuple[str, str]]  # ("image", column) for --image COLUMN, and so on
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
    def wanted(self) -> Sequence[str]:
        """The columns that the flags name, by which a reader recognizes the header."""
        if self.embed:
            return Template(self.embed, may_be_fixed=True).names or [self.embed]
        files = [column for _, column in self.media]
        names = PROMPT_COLUMNS if self.template is None else Template(self.template, may_be_fixed=bool(files)).names
        return [*names, *files]

    def source(self, path: Path) -> InputFile:
        return InputFile(path, str(self.file), self.wanted, self.encoding, self.sheet, not self.no_header)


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


def _tagged(kind: str) -> Callable[[str], tuple[str, str]]:
    return lambda column: (kind, column)


_number = number("such as 0.5")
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


def parse(
    parser: ArgumentParser, arguments: Sequence[str], add_stack_flags: Callable[[ArgumentParser], list[str]]
) -> Options:
    """Parse and check the arguments. With no URL, `add_stack_flags` adds more flags and returns their names."""
    _describe(parser)
    given, unknown = parser.parse_known_args(arguments)
    url = given.url or os.environ.get("HEADRACE_URL")
    if url and unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)} (with --url, the server has its own settings)")
    settings = [] if url else add_stack_flags(parser)
    options = parser.parse_args(arguments, Options())

    def chosen(names: Sequence[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(options, name)) is not None}

    task, kinds = options.task, [kind for kind, _ in options.media]
    if (options.choices or options.schema is not None) and task not in (None, "chat", "completion"):
        raise InputError(f"--task {task} gives answers of its own form; leave out --choices and --schema")
    if task == "transcription" and (kinds != ["audio"] or options.template is not None):
        raise InputError("--task transcription takes one --audio COLUMN, and no other media or template")
    if kinds and task not in (None, "chat", "transcription"):
        raise InputError(f"--task {task} takes only text; leave it out, or --{kinds[0]}")
    options.url, options.sampling, options.stack = url, chosen([*SAMPLING, "reasoning_effort"]), chosen(settings)
    _check_embedding(options)
    return options


def _check_embedding(options: Options) -> None:
    if options.embed is None:
        if given := [name for name in ("dimensions", "prompt_name", "truncate") if getattr(options, name)]:
            raise InputError(f"{flag(given[0])} is for vectors; give --embed COLUMN, or leave it out")
        return
    if not options.embed.strip():
        raise InputError("--embed is empty; give it the name of a column")
    given = [name for name in ("template", "choices", "schema", "task", "detail") if getattr(options, name) is not None]
    if given := [*given, *options.sampling, *(kind for kind, _ in options.media)]:
        raise InputError(f"--embed makes vectors of text, and takes no {flag(given[0])}; leave it out")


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
        add(f"--{kind}", dest="media", action="append", default=[], type=_tagged(kind), metavar="COLUMN", help=about)
    add("--detail", choices=("low", "high"), help="low shows each picture whole and small, which is much faster.")
    constraint("--choices", type=_choices, metavar="A,B,C", help="The answer is one of these.")
    constraint("--schema", type=_schema, metavar="JSON|PATH", help="The answer is JSON that fits this schema.")
    tasks = [*text_tasks(), "transcription"]
    add("--task", choices=tasks, help="Default: chat with a template or a constraint, and otherwise routed.")
    add("--model", metavar="NAME", help="Default: the server's.")
    add("--reasoning-effort", choices=_EFFORTS, help="Lets a reasoning model think first. Default: none.")

    add = parser.add_argument_group("vectors, in place of answers").add_argument
    add("--embed", metavar="COLUMN", help='The column to embed, or a template: "passage: {title} {text}".')
    add("--dimensions", type=positive, metavar="N", help="Keep only the first N of each vector.")
    add("--prompt-name", metavar="NAME", help="One of the model's prompts, to put before each text.")
    add("--truncate", action="store_true", help="Cut a text that is too long for the model. Otherwise its row fails.")

    add = parser.add_argument_group("sampling, as in the HTTP API").add_argument
    for name, read in SAMPLING.items():
        placeholder = "NUMBER" if read is _number else "TEXT" if read is str else "N"
        add(flag(name), type=read, metavar=placeholder, action="append" if read is str else "store")

    add = parser.add_argument_group("reading, where the file leaves a doubt").add_argument
    add("--sheet", metavar="NAME", help="The workbook's sheet. Default: the one with the columns.")
    add("--encoding", type=encoding, metavar="NAME", help="Default: UTF-8, -16, -32 or Windows-1252, by its bytes.")
    add("--no-header", action="store_true", help="The first row is data. The columns are column_1, column_2, ...")
