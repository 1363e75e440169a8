"""Decides whether a command carries on an earlier run, replaces it, or is refused."""

import hashlib
from typing import Any

from headrace.tables.cells import as_json
from headrace.tables.errors import InputError
from headrace.tables.state import State
from headrace.tables.table import Table
from headrace_cli.run.options import Options

Settings = dict[str, Any]


def settings_of(options: Options, table: Table, model: Settings) -> Settings:
    """Whatever decides the answers."""
    shared = {"template": options.template, "choices": options.choices, "schema": options.schema, "task": options.task}
    media = {kind: [column for its, column in options.media if its == kind] for kind, _ in options.media}
    return {"input": table.digest, **shared, **media, "detail": options.detail, **model, **options.sampling}


def must_start_over(state: State, settings: Settings, table: Table, options: Options) -> bool:
    """Raises InputError where that would discard work which the command has not given up."""
    before = state.fact("settings")
    if before is None:
        return False
    if not (settings["model"] and before["model"]):  # a server whose model was still loading could not name it
        before["model"] = settings["model"] = settings["model"] or before["model"]
    changed = [name for name in {**before, **settings} if before.get(name) != settings.get(name)]
    if changed == ["input"] and options.retry_failed and state.fact("answered") == answered_digest(state, table):
        changed = []  # only rows that failed were mended
    causes = [_change(name, before.get(name), settings.get(name), table) for name in changed]
    if state.fact("whole") and options.limit:
        causes.append("--limit would cut it short")
    complete = bool(state.fact("complete"))
    if complete and (options.overwrite or not options.output.exists()):
        return True
    if not causes:
        return False
    # Trying out a template is what a preview is for.
    precious = complete or state.parts() or (state.has_answers() and (state.fact("whole") or not state.fact("ended")))
    if precious and not options.overwrite:
        raise InputError(
            f"there is {'a finished' if complete else 'an unfinished'} run for {options.output}, and "
            f"{'; '.join(causes)}. Repeat that run's command, choose another -o, or discard it with --overwrite"
        )
    return True


def answered_digest(state: State, table: Table) -> str:
    """Of the rows that have answers, and where they are."""
    digest = hashlib.sha256(str(table.count).encode())
    for index, row in enumerate(table.rows()):
        if (outcome := state.outcome(index)) and outcome.error is None:
            digest.update(ascii((index, row.cells)).encode())
    return digest.hexdigest()


def _change(name: str, before: object, now: object, table: Table) -> str:
    if name == "input":
        return f"the input {table.source.name} has changed"
    was, now = ("not given" if value is None else as_json(value)[:200] for value in (before, now))
    return f"--{name.replace('_', '-')} has changed: it was {was}, and is {now}"
