"""Stores a run's progress beside its output, so that the same command can resume it."""

import fcntl
import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from headrace.tables.errors import InputError, StateError
from headrace.tables.table import Outcome

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE outcomes (row INTEGER PRIMARY KEY, answer TEXT, task TEXT, finish_reason TEXT, error TEXT);
CREATE TABLE parts (file TEXT PRIMARY KEY, server TEXT, first INTEGER, last INTEGER, batch TEXT);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass
class Part:
    """One uploaded batch: the rows from `first` to `last` that had no outcome when it was sent."""

    file: str
    server: str  # its URL, or "" for the run's own stack
    first: int
    last: int
    batch: str | None = None


class State:
    """A run's outcomes by row index, its open batches, and named facts about it. Each write is one transaction."""

    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.scratch, self.stack = folder / "scratch", folder / "stack"
        self._database = database

    def fact(self, name: str) -> Any:
        found = self._database.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return json.loads(found[0]) if found else None

    def record(self, **facts: object) -> None:
        self._write("REPLACE INTO facts VALUES (?, ?)", [(name, json.dumps(value)) for name, value in facts.items()])

    def parts(self) -> list[Part]:
        return [Part(*row) for row in self._database.execute("SELECT * FROM parts ORDER BY first")]

    def save_part(self, part: Part) -> None:
        self._write("REPLACE INTO parts VALUES (?, ?, ?, ?, ?)", [astuple(part)])

    def delete_part(self, part: Part) -> None:
        self._write("DELETE FROM parts WHERE file = ?", [(part.file,)])

    def store(self, outcomes: Iterable[tuple[int, Outcome]]) -> None:
        self._write("INSERT OR IGNORE INTO outcomes VALUES (?, ?, ?, ?, ?)", ((row, *it) for row, it in outcomes))

    def outcome(self, index: int) -> Outcome | None:
        found = self._database.execute("SELECT * FROM outcomes WHERE row = ?", [index]).fetchone()
        return Outcome(*found[1:]) if found else None

    def count(self, below: int, start: int = 0) -> tuple[int, int]:
        """Count the rows from `start` to before `below` that have an outcome, and those among them that failed."""
        query = "SELECT count(*), count(error) FROM outcomes WHERE row >= ? AND row < ?"
        done, failed = self._database.execute(query, [start, below]).fetchone()
        return done, failed

    def has_answers(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM outcomes WHERE error IS NULL LIMIT 1").fetchone())

    def answer_size(self) -> int:
        """The length of any one answer, or 0 if there is none."""
        found = self._database.execute("SELECT length(answer) FROM outcomes WHERE error IS NULL LIMIT 1").fetchone()
        return int(found[0]) if found else 0

    def forget_failures(self, below: int) -> None:
        self._write("DELETE FROM outcomes WHERE error IS NOT NULL AND row < ?", [(below,)])

    def forget_rows(self) -> None:
        self.clear_stack()  # first, or a crash could leave it with batches that nobody collects
        self._database.executescript("BEGIN; DELETE FROM outcomes; DELETE FROM parts; COMMIT; VACUUM;")

    def clear_stack(self) -> None:
        if self.stack.exists():  # renamed first, so that no stack ever starts on half of its files
            shutil.rmtree(self.stack.rename(self.scratch / "cleared"))

    def _write(self, statement: str, rows: Iterable[tuple[Any, ...]]) -> None:
        with self._database:
            self._database.executemany(statement, rows)


def folder_for(output: Path) -> Path:
    return output.with_name(f".{output.name}.headrace")


@contextmanager
def opened(output: Path) -> Iterator[State]:
    """Open and lock the state for this output. If the run never records its settings, nothing is left behind."""
    folder = folder_for(output)
    with ExitStack() as resources:
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            resources.callback(os.close, lock := os.open(folder, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            message = f"another `headrace run` is writing {output}; wait for it, or choose another -o"
            raise InputError(message) from error
        except OSError as error:
            raise InputError(f"cannot write in {folder.parent}: {error.strerror}") from error
        try:
            database = resources.enter_context(closing(sqlite3.connect(folder / "state.sqlite")))
            _check_format(database, folder)
            state = State(folder, database)
            shutil.rmtree(state.scratch, ignore_errors=True)
            state.scratch.mkdir()
            try:
                yield state
            finally:
                shutil.rmtree(state.scratch if state.fact("settings") else folder, ignore_errors=True)
        except sqlite3.OperationalError as error:
            raise StateError(f"cannot keep the run's progress in {folder}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise StateError(f"the run's progress is damaged ({error}); delete {folder} to start again") from error


def _check_format(database: sqlite3.Connection, folder: Path) -> None:
    [found] = database.execute("PRAGMA user_version").fetchone()
    if not found:
        database.executescript(_SCHEMA)
    elif found != FORMAT:
        raise InputError(
            f"{folder} has format {found}, and this Headrace reads format {FORMAT}; "
            "finish the run with the release that began it, or delete that folder to start again"
        )
