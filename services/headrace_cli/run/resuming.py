"""Protects earlier work: decides whether a command resumes or replaces a run, and when it may write the output."""

import hashlib
import os
import shutil
from pathlib import Path

from headrace.client.bulk.question import Settings, changes
from headrace.tables.cells import as_json
from headrace.tables.errors import InputError
from headrace.tables.formats import Writer
from headrace.tables.state import State, folder_for
from headrace.tables.table import Results, Table
from headrace_cli.arguments import flag
from headrace_cli.run.options import Options


def updates(state: State, options: Options) -> bool:
    """Whether this command reuses the stored run's answers by their requests. Raise InputError if it cannot."""
    if not options.update:
        return False
    if state.fact("whole") and options.limit:
        raise InputError(f"--limit would cut {options.output} short; choose another -o for a preview")
    if _knows_requests(state):
        return True
    if (state.fact("complete") or not state.fact("settings")) and options.output.exists() and not options.overwrite:
        raise InputError(
            f"--update needs the answers that a run keeps in {folder_for(options.output)}, and there are none; "
            "give --overwrite to compute every row, and the next --update will find them"
        )
    return False


def _knows_requests(state: State) -> bool:
    """Whether the stored answers have their requests beside them. An earlier release kept none."""
    return bool(state.fact("settings") and state.fact("settings") == state.fact("planned"))


def raises_max_tokens(state: State, settings: Settings, options: Options) -> bool:
    """Whether this command is a retry that gives answers more room than the stored run did."""
    before = state.fact("settings")
    return bool(before and options.retry_failed and settings.get("max_tokens", 0) > before.get("max_tokens", 0))


def must_start_over(state: State, settings: Settings, table: Table, options: Options) -> bool:
    """Whether the stored run must be discarded. Raise InputError if that would lose work without --overwrite."""
    before = state.fact("settings")
    if before is None:
        return False
    changed = changes(before, settings)
    if raises_max_tokens(state, settings, options):
        changed.remove("max_tokens")
    if changed == ["input"] and options.retry_failed and state.fact("answered") == answered_digest(state, table):
        changed = []  # only rows that had failed were edited
    causes = [_change(name, before.get(name), settings.get(name), table) for name in changed]
    if state.fact("whole") and options.limit:
        causes.append("--limit would cut it short")
    complete = bool(state.fact("complete"))
    if complete and (options.overwrite or not options.output.exists()):
        return True
    if not causes:
        return False
    # A finished preview may be discarded without asking, since it is there to try templates out.
    precious = complete or state.parts() or (state.has_answers() and (state.fact("whole") or not state.fact("ended")))
    if precious and not options.overwrite:
        update = "compute only what has changed with --update, " * (_knows_requests(state) and not options.limit)
        raise InputError(
            f"there is {'a finished' if complete else 'an unfinished'} run for {options.output}, and "
            f"{'; '.join(causes)}. Repeat that run's command, {update}"
            "choose another -o, or discard it with --overwrite"
        )
    return True


def answered_digest(state: State, table: Table) -> str:
    """Hash the answered rows with their positions, to tell later whether only failed rows were edited."""
    digest = hashlib.sha256(str(table.count).encode())
    for index, row in enumerate(table.rows()):
        if (outcome := state.outcome(index)) and outcome.error is None:
            digest.update(ascii((index, row.cells)).encode())
    return digest.hexdigest()


def _change(name: str, before: object, now: object, table: Table) -> str:
    if name == "input":
        return f"the input {table.source.name} has changed"
    was, now = ("not given" if value is None else as_json(value)[:200] for value in (before, now))
    return f"{flag(name)} has changed: it was {was}, and is {now}"


def check_path(options: Options) -> None:
    output = options.output
    if not output.parent.is_dir():
        raise InputError(f"-o {output}: there is no folder {output.parent}")
    if output.exists() and not output.is_file():
        raise InputError(f"-o {output} is not a file")
    if output.exists() and options.file.exists() and output.samefile(options.file):
        raise InputError(f"-o {output} is the input; choose another name")


def check_replaceable(output: Path, state: State) -> None:
    """Refuse to replace a file that this run did not write, or that was edited since."""
    if not output.exists() or not output.stat().st_size:
        return
    written = state.fact("written")
    if not written:
        raise InputError(f"{output} exists; move it away, choose another -o, or give --overwrite")
    if _digest(output) not in written:
        raise InputError(f"{output} was edited after this run wrote it; move it away, or give --overwrite")


def publish(write: Writer, results: Results, options: Options, state: State) -> None:
    """Write the output so that it appears whole or not at all."""
    target, draft = options.output.resolve(), state.scratch / "output"
    write(results, draft)
    _sync(draft)
    if not options.overwrite:
        check_replaceable(options.output, state)  # again, since hours may have passed
    if target.exists():
        shutil.copymode(target, draft)
    # Record both the new and the old file as this run's, since a crash could leave either in place.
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
