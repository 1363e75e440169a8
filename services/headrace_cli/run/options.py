"""The flags of `headrace run`."""

import json
import os
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from headrace.client.bulk.question import SAMPLING, Question
from headrace.registry import text_tasks
from headrace.tables.cells import as_text
from headrace.tables.errors import InputError
from headrace.tables.table import InputFile
from headrace_cli.arguments import encoding, flag, number, positive

# Of text, or of numbers and booleans. Labels in brackets, such as `[1],[2]` or `[none],spam`, are not one.
_JSON_ARRAY = re.compile(r'\s*\[(\s*".*|([-+\d\s.,eE]|true|false)*\]\s*)', re.DOTALL)


class Options(Question):
    file: Path
    output: Path
    format: str | None
    limit: int | None
    update: bool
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
    def to_stdout(self) -> bool:
        return str(self.output) == "-"

    def source(self, path: Path) -> InputFile:
        return InputFile(path, str(self.file), self.wanted, self.encoding, self.sheet, not self.no_header)


class _TaskNames(list[str]):
    """Lists the built-in tasks and admits any name, since only a server or a worker knows the custom ones."""

    def __contains__(self, name: object) -> bool:
        return True


def _choices(text: str) -> list[str]:
    choices = list(map(as_text, _json(text) if _JSON_ARRAY.fullmatch(text) else map(str.strip, text.split(","))))
    if len(set(choices) - {""}) < 2:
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
_READERS: dict[str, Callable[[str], object]] = {"max_tokens": positive, "top_k": int, "seed": int, "stop": str}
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

    options.url, options.sampling, options.stack = url, chosen([*SAMPLING, "reasoning_effort"]), chosen(settings)
    options.remote, options.media_folder = bool(url), options.file.parent
    options.check()
    _check_embedding(options)
    _check_output(options)
    return options


def _check_output(options: Options) -> None:
    if options.format and not options.to_stdout:
        raise InputError("--format is for -o -; a file's extension sets its format")
    if options.to_stdout and (given := [name for name in ("update", "retry_failed") if getattr(options, name)]):
        raise InputError(f"{flag(given[0])} works on an earlier output, so -o has to name a file")


def _check_embedding(options: Options) -> None:
    if options.embed is None:
        if given := [name for name in ("dimensions", "prompt_name", "truncate") if getattr(options, name)]:
            raise InputError(f"{flag(given[0])} is for vectors; give --embed COLUMN, or leave it out")
        return
    if not options.embed.strip():
        raise InputError("--embed is empty; give it the name of a column")
    for_text = ("template", "system", "choices", "schema", "task", "detail")
    given = [name for name in for_text if getattr(options, name) is not None]
    if given := [*given, *options.sampling, *(kind for kind, _ in options.media)]:
        raise InputError(f"--embed makes vectors of text, and takes no {flag(given[0])}; leave it out")


def _describe(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE -o OUT [flags]"
    parser.epilog = (
        "Without --url the run starts its own stack, and takes the flags of `headrace worker`, such as --threads. "
        "After Ctrl-C or a crash, the same command carries on."
    )
    add = parser.add_argument
    about = "CSV, TSV, xlsx, Parquet, JSONL, a JSON array, or a prompt to a line. It may be gzipped."
    add("file", type=Path, metavar="FILE", help=about)
    about = ".csv, .tsv, .xlsx, .parquet, .jsonl or .json, or - for standard output."
    add("-o", "--output", type=Path, metavar="OUT", required=True, help=about)
    add("--format", choices=("csv", "tsv", "jsonl", "json"), help="For -o -. Default: a CSV's or TSV's own, or jsonl.")
    add("--limit", type=positive, metavar="N", help="Preview the first N rows. The full run reuses their answers.")
    add("--update", action="store_true", help="Compute only the rows whose prompt or settings differ from OUT's.")
    add("--retry-failed", action="store_true", help="Run only the rows that failed again. --max-tokens may be raised.")
    add("--overwrite", action="store_true", help="Replace OUT, and discard answers that other settings gave.")
    add("--excel", action="store_true", help="Write a CSV as Excel needs it: with a BOM, and the input's semicolons.")
    add("--url", help="A gateway to use. Default: HEADRACE_URL, or else a stack of the run's own.")
    add("--api-key", metavar="KEY", help="Default: HEADRACE_API_KEY, which other users cannot see.")

    group = parser.add_argument_group("for every row")
    add, constraint = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--template", metavar="TEXT", help='Builds the prompt from columns: "Classify: {text}".')
    add("--system", metavar="TEXT", help="The system message of each chat.")
    for kind in ("image", "video", "audio"):
        about = f"A column of {kind} files' paths, to put before the prompt. It can be given several times."
        add(f"--{kind}", dest="media", action="append", default=[], type=_tagged(kind), metavar="COLUMN", help=about)
    add("--detail", choices=("low", "high"), help="low shows each picture whole and small, which is much faster.")
    constraint("--choices", type=_choices, metavar="A,B,C", help="The answer is one of these.")
    constraint("--schema", type=_schema, metavar="JSON|PATH", help="The answer is such JSON, a column a property.")
    add("--confidence", action="store_true", help="With --choices, adds each label's probability, and the winner's.")
    about = "%(choices)s, or a custom task. Default: chat with a template or a constraint, and otherwise routed."
    add("--task", choices=_TaskNames([*text_tasks(), "transcription"]), metavar="NAME", help=about)
    add("--model", metavar="NAME", help="Default: the server's.")
    add("--reasoning-effort", choices=_EFFORTS, help="Lets a reasoning model think first. Default: none.")

    add = parser.add_argument_group("vectors, in place of answers").add_argument
    add("--embed", metavar="COLUMN", help='The column to embed, or a template: "passage: {title} {text}".')
    add("--dimensions", type=positive, metavar="N", help="Keep only the first N of each vector.")
    add("--prompt-name", metavar="NAME", help="One of the model's prompts, to put before each text.")
    add("--truncate", action="store_true", help="Cut a text that is too long for the model. Otherwise its row fails.")

    add = parser.add_argument_group("sampling, as in the HTTP API").add_argument
    for name in SAMPLING:
        read = _READERS.get(name, _number)
        placeholder = "NUMBER" if read is _number else "TEXT" if read is str else "N"
        add(flag(name), type=read, metavar=placeholder, action="append" if read is str else "store")

    add = parser.add_argument_group("reading, where the file leaves a doubt").add_argument
    add("--sheet", metavar="NAME", help="The workbook's sheet. Default: the one with the columns.")
    add("--encoding", type=encoding, metavar="NAME", help="Default: UTF-8, -16, -32 or Windows-1252, by its bytes.")
    add("--no-header", action="store_true", help="The first row is data. The columns are column_1, column_2, ...")
