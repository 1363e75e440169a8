"""Puts requests that begin alike next to one another, so that a worker computes what they share once."""

import json
import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice

from headrace.client.bulk.embedding import Line

_WINDOW_ROWS, _WINDOW_BYTES = 250_000, 256 << 20
_PROMPT_FIELDS = ("model", "tools", "messages", "prompt")  # in the order in which they decide a prompt's start


def by_prefix(lines: Iterator[Line]) -> Iterator[Line]:
    """Sort each window of requests by their prompts. SQLite sorts in a temporary file, so memory stays small."""
    for first in lines:
        with closing(sqlite3.connect("")) as window:
            window.execute("CREATE TABLE lines (prompt, line)")
            size = 0
            for line in chain([first], islice(lines, _WINDOW_ROWS - 1)):
                prompt = json.dumps([line[2].get(name) for name in _PROMPT_FIELDS])
                window.execute("INSERT INTO lines VALUES (?, ?)", [prompt, pickle.dumps(line)])
                if (size := size + len(prompt)) >= _WINDOW_BYTES:
                    break
            yield from (pickle.loads(it) for [it] in window.execute("SELECT line FROM lines ORDER BY prompt, rowid"))
