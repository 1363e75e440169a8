from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from headrace.tables import formats
from headrace.tables.table import InputFile, Table


@pytest.fixture
def load(tmp_path: Path) -> Callable[..., Table]:
    """Read a file with these options. Content, if there is any, is written to it first."""

    def load(name: str, content: str | bytes | None = None, **options: Any) -> Table:
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return formats.read(InputFile(path, name, **options))

    return load
