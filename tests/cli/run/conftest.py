from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

import pytest

from headrace_cli.run import readers
from headrace_cli.run.options import Options, parse
from headrace_cli.run.table import PROMPT_COLUMNS, Reading, Table


@pytest.fixture
def load(tmp_path: Path) -> Callable[..., tuple[Table, Options]]:
    """Reads a file as the command would with these flags. Content, if there is any, is written to it first."""

    def load(name: str, content: str | bytes | None = None, *flags: str) -> tuple[Table, Options]:
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        options = parse(ArgumentParser(), [str(path), "-o", "out.csv", "--url", "http://unused.invalid", *flags])
        wanted = options.wanted or PROMPT_COLUMNS
        reading = Reading(path, name, wanted, options.encoding, options.sheet, not options.no_header)
        return readers.read(reading), options

    return load
