"""Stores a run's progress so that it can be resumed, and its answers, so that an update can reuse them."""

import fcntl
import hashlib
import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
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
# A request is repeatable if it gets the same answer each time. Equal requests that are not are numbered as draws, so
# that each keeps an answer of its own. `earlier` has the answers that an update has set aside.
_REUSE_SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS requests (row INTEGER PRIMARY KEY, digest BLOB NOT NULL, repeatable INTEGER NOT NULL);
CREATE INDEX IF NOT EXISTS equal_requests ON requests (digest);
CREATE TABLE IF NOT EXISTS earlier (digest, draw, answer, task, finish_reason, error, PRIMARY KEY (digest, draw));
CREATE TEMP VIEW draws AS
    SELECT row, digest, CASE WHEN repeatable THEN 1 ELSE row_number() OVER (PARTITION BY digest ORDER BY row) END
    AS draw FROM requests;
CREATE TEMP VIEW waiting AS
    SELECT row, repeatable AND row > (SELECT min(row) FROM requests WHERE digest = this.digest) AS is_copy
    FROM requests AS this WHERE NOT EXISTS (SELECT 1 FROM outcomes WHERE row = this.row);
COMMIT;
"""
_OUTCOME = "answer, task, finish_reason, error"


@dataclass
class Part:
    """One uploaded batch: some or all of the rows from `first` to `last`."""

    file: str
    server: str  # its URL, or "" for the run's own stack
    first: int
    last: int
    batch: str | None = None


class State:
    """A run's outcomes by row index, its open batches, and named facts about it."""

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
        self._write("REPLACE INTO outcomes VALUES (?, ?, ?, ?, ?)", ((row, *it) for row, it in outcomes))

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

    def store_plan(self, requests: Iterable[tuple[int, bytes, bool]], failures: Iterable[tuple[int, Outcome]]) -> None:
        """Store rows' requests, each as a digest and whether it is repeatable, and the rows that have failed."""
        self.store(failures)
        self._write("REPLACE INTO requests VALUES (?, ?, ?)", requests)

    def has_request(self, index: int) -> bool:
        return bool(self._database.execute("SELECT 1 FROM requests WHERE row = ?", [index]).fetchone())

    def needs_computing(self, index: int) -> bool:
        return bool(self._database.execute("SELECT 1 FROM waiting WHERE row = ? AND NOT is_copy", [index]).fetchone())

    def count_copies(self, below: int) -> int:
        """Count the rows that wait for the answer to an earlier row's equal request."""
        query = "SELECT count(*) FROM waiting WHERE row < ? AND is_copy"
        return int(self._database.execute(query, [below]).fetchone()[0])

    def share(self) -> None:
        """Give each repeatable request's outcome to the other rows that make it."""
        known = f"SELECT digest, {_OUTCOME} FROM requests JOIN outcomes USING (row) WHERE repeatable GROUP BY digest"
        self._run(f"INSERT OR IGNORE INTO outcomes SELECT row, {_OUTCOME} FROM ({known}) JOIN requests USING (digest)")

    def set_aside(self) -> None:
        """File the outcomes under their requests in place of their rows, since the rows are about to change."""
        self._run(
            f"REPLACE INTO earlier SELECT digest, draw, {_OUTCOME} FROM draws JOIN outcomes USING (row)",
            "DELETE FROM outcomes",
            "DELETE FROM requests",
        )

    def reuse(self) -> int:
        """Give the outcomes that were set aside to the rows that make their requests, and count those."""
        found = f"SELECT row, {_OUTCOME} FROM draws JOIN earlier USING (digest, draw)"
        return self._run(f"INSERT OR IGNORE INTO outcomes {found}")

    def forget_failures(self, below: int, cut_too: bool = False) -> None:
        failed = "(error IS NOT NULL OR finish_reason = 'length')" if cut_too else "error IS NOT NULL"
        self._run(
            "DELETE FROM earlier WHERE error IS NOT NULL",
            f"DELETE FROM requests WHERE row IN (SELECT row FROM outcomes WHERE {failed} AND row < {below:d})",
            f"DELETE FROM outcomes WHERE {failed} AND row < {below:d}",
        )

    def forget_requests(self) -> None:
        self._run("DELETE FROM requests")

    def forget_answers(self) -> None:
        self._run(*(f"DELETE FROM {table}" for table in ("outcomes", "requests", "earlier", "parts")))

    def forget_rows(self) -> None:
        self.clear_stack()  # first, or a crash could leave it with batches that nobody collects
        self.forget_answers()
        self._database.execute("VACUUM")

    def tidy(self) -> None:
        """Drop what only a run that is under way needs."""
        self.clear_stack()
        if self._run("DELETE FROM earlier"):
            self._database.execute("VACUUM")

    def discard(self) -> None:
        """Forget the run, so that its folder goes when it is closed."""
        self.forget_rows()
        self._run("DELETE FROM facts")

    def clear_stack(self) -> None:
        if self.stack.exists():  # renamed first, so that no stack ever starts on half of its files
            shutil.rmtree(self.stack.rename(self.scratch / "cleared"))

    def _run(self, *statements: str) -> int:
        """Run the statements as one transaction, and count the rows that they changed."""
        with self._database:
            return sum(self._database.execute(statement).rowcount for statement in statements)

    def _write(self, statement: str, rows: Iterable[tuple[Any, ...]]) -> None:
        with self._database:
            self._database.executemany(statement, rows)


def folder_for(output: Path) -> Path:
    return output.with_name(f".{output.name}.headrace")


def folder_in_cache(settings: object) -> Path:
    """Choose the folder for a run that has no output file, so that the same run finds it again."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "headrace" / "runs" / hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:24]


def opened(output: Path) -> AbstractContextManager[State]:
    busy = f"another `headrace run` is writing {output}; wait for it, or choose another -o"
    return opened_in(folder_for(output), busy)


@contextmanager
def opened_in(folder: Path, busy: str = "the same run is under way elsewhere; wait for it to end") -> Iterator[State]:
    """Open and lock the state in a folder of its own. If the run never records its settings, the folder is removed."""
    with ExitStack() as resources:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            resources.callback(os.close, lock := os.open(folder, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(busy) from error
        except OSError as error:
            raise InputError(f"cannot write in {folder.parent}: {error.strerror}") from error
        try:
            database = resources.enter_context(closing(sqlite3.connect(folder / "state.sqlite")))
            _check_format(database, folder)
            database.executescript(_REUSE_SCHEMA)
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
