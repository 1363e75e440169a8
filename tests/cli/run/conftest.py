from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

import pytest

from headrace.tables import formats
from headrace.tables.table import Table
from headrace_cli.run.options import Options, parse


@pytest.fixture
def load(tmp_path: Path) -> Callable[..., tuple[Table, Options]]:
    """Reads a file as the command would with these flags. Content, if there is any, is written to it first."""

    def load(name: str, content: str | bytes | None = None, *flags: str) -> tuple[Table, Options]:
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        options = parse(
            ArgumentParser(), [str(path), "-o", "out.csv", "--url", "http://unused.invalid", *flags], pytest.fail
        )
        return formats.read(options.source(path)), options

    return load
