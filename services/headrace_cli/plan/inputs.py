"""Reads the inputs of `headrace plan`: a trace, from any table that `headrace run` reads, and the devices."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import msgspec

from headrace.tables import formats
from headrace.tables.cells import folded
from headrace.tables.errors import InputError
from headrace.tables.table import InputFile, Row, Table
from headrace_planner.device import GPUS, SHAPES, Device, Shape, derive
from headrace_planner.simulation import Arrival

T = TypeVar("T")

DEFAULT_MODEL = "Qwen/Qwen3-8B"
FIGURES = ("price", "watts", "link", "places", "step_tokens", "pages")
_TIME = ("timestamp", "time", "arrival")
_PROMPT = ("ContextTokens", "context_tokens", "prompt_tokens", "input_tokens")
_OUTPUT = ("GeneratedTokens", "generated_tokens", "completion_tokens", "output_tokens")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,'’\s]\d{3})+")
_WHOLE = re.compile(r"\+?(\d{1,9})([.,]00?)?")  # not 1.000, which is a thousand in half the world
_DECIMAL = re.compile(r"\d+(\.\d+)?([eE][+-]?\d+)?")
_EPOCH_MILLISECONDS = 1e11  # as seconds, this is in the year 5138


def read_trace(path: Path, encoding: str | None, sheet: str | None, say: Callable[[str], None]) -> list[Arrival]:
    """Read the requests in order of arrival, with the first at time 0."""
    source = InputFile(path, str(path), (*_TIME, *_PROMPT, *_OUTPUT), encoding, sheet)
    try:
        table = formats.read(source)
    except OSError as error:
        raise source.error(f"cannot read it: {error.strerror}") from error
    time, prompt, output = (_column(table, names) for names in (_TIME, _PROMPT, _OUTPUT))

    def cell(row: Row, column: str, parse: Callable[[str], T | None], expected: str) -> T:
        value = row.cells.get(column)
        text = "" if value is None else str(value).strip()
        if (parsed := parse(text)) is None:
            raise source.error(f"{column} is {repr(text[:40]) if text else 'empty'}; write {expected}", row.line)
        return parsed

    arrivals, kinds, tokens = [], set(), "a whole number of tokens, such as 1200"
    for row in table.rows():
        if row.problem:
            raise source.error(row.problem, row.line)
        at, kind = cell(row, time, _moment, "seconds, such as 12.5, or a time such as 2024-05-31 18:15:46.68")
        kinds.add(kind)
        if len(kinds) > 1:
            raise source.error(f"{time} mixes {' and '.join(sorted(kinds))}; write all alike", row.line)
        arrivals.append(Arrival(at, cell(row, prompt, _count, tokens), cell(row, output, _count, tokens)))

    trace = sorted((it for it in arrivals if it.prompt and it.output), key=lambda it: it.at)
    if not trace:
        raise source.error("no request in it has both a prompt and an output")
    if skipped := len(arrivals) - len(trace):
        source.notes["empty"] = f"Left out for having no prompt or no output: {skipped} of {len(arrivals)} requests."
    for note in source.notes.values():
        say(note)
    return [it._replace(at=it.at - trace[0].at) for it in trace]


def _column(table: Table, names: tuple[str, ...]) -> str:
    found = [column for column in table.columns if folded(table.titles[column]) in map(folded, names)]
    if len(found) > 1:
        raise table.source.error(f"its columns {' and '.join(found)} mean the same; keep one")
    if not found:
        raise table.source.error(f"it needs a column named {' or '.join(names)}, and has {', '.join(table.columns)}")
    return found[0]


def _count(text: str) -> int | None:
    if "e" in text.lower() and _DECIMAL.fullmatch(text):
        text = repr(float(text))
    whole = _WHOLE.fullmatch(re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text)
    return int(whole[1]) if whole else None


def _moment(text: str) -> tuple[float, str] | None:
    """Parse a time. Return it in seconds, with the name of its notation."""
    if _DECIMAL.fullmatch(text) and math.isfinite(number := float(text)):
        return (number, "seconds") if number < _EPOCH_MILLISECONDS else (number / 1000, "milliseconds since 1970")
    with suppress(ValueError):
        moment = datetime.fromisoformat(re.sub(r"^(\d{4})[/.](\d\d)[/.]", r"\1-\2-", text).replace(" UTC", "Z"))
        kind = "times with a zone" if moment.tzinfo else "times with no zone"
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), kind
    return None


def read_device(text: str, model: str | None) -> Device:
    """Parse a GPU's name or a measured file's path, followed by figures to change, as in `h100,price=3`."""
    name, *changes = (part.strip() for part in text.split(","))
    if name.lower() in GPUS:
        device = derive(name.lower(), model or DEFAULT_MODEL, _shape(model or DEFAULT_MODEL))
    elif Path(name).is_file():
        device = _decoded(Path(name), Device, "a file from `headrace measure`")
        if model and model != device.model:
            raise InputError(f"{name} was measured with {device.model}, and --model is {model}; measure it again")
    else:
        raise InputError(f"the device {name!r} is neither one of {', '.join(GPUS)} nor a file from `headrace measure`")
    fields = msgspec.to_builtins(device)
    for change in changes:
        figure, equals, value = (part.strip() for part in change.partition("="))
        if not equals or figure.replace("-", "_") not in FIGURES:
            raise InputError(f"{change!r} in {text!r} must be FIGURE=NUMBER, with one of {', '.join(FIGURES)}")
        fields[figure.replace("-", "_")] = value
    try:
        return msgspec.convert(fields, Device, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the device {text!r} has a bad figure: {error}") from error


def _shape(model: str) -> Shape:
    if model in SHAPES:
        return SHAPES[model]
    path = Path(model) / "config.json" if Path(model).is_dir() else Path(model)
    if not path.is_file():
        raise InputError(f"--model is {model!r}; give {', '.join(SHAPES)}, or the path of a model's config.json")
    return _decoded(path, Shape, "the config.json of a dense decoder")


def _decoded(path: Path, kind: type[T], expected: str) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is not {expected}: {error}") from error
