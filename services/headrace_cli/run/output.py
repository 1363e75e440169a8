"""The output file appears whole or not at all, and replaces only what this run wrote."""

import hashlib
import os
import shutil
from pathlib import Path

from headrace.tables.errors import InputError
from headrace.tables.formats import Writer
from headrace.tables.state import State
from headrace.tables.table import Results
from headrace_cli.run.options import Options


def check_path(options: Options) -> None:
    output = options.output
    if not output.parent.is_dir():
        raise InputError(f"-o {output}: there is no folder {output.parent}")
    if output.exists() and not output.is_file():
        raise InputError(f"-o {output} is not a file")
    if output.exists() and options.file.exists() and output.samefile(options.file):
        raise InputError(f"-o {output} is the input; choose another name")


def check_replaceable(output: Path, state: State) -> None:
    if not output.exists() or not output.stat().st_size:
        return
    written = state.fact("written")
    if not written:
        raise InputError(f"{output} exists; move it away, choose another -o, or give --overwrite")
    if _digest(output) not in written:
        raise InputError(f"{output} was edited after this run wrote it; move it away, or give --overwrite")


def publish(write: Writer, results: Results, options: Options, state: State) -> None:
    target, draft = options.output.resolve(), state.scratch / "output"
    write(results, draft)
    _sync(draft)
    if not options.overwrite:
        check_replaceable(options.output, state)  # hours may have passed
    if target.exists():
        shutil.copymode(target, draft)
    # Both are this run's own, since a crash could leave either in place.
    state.record(written=[_digest(path) for path in (draft, target) if path.exists()])
    draft.replace(target)
    _sync(target.parent)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
