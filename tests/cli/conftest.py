import os
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from headrace_cli.main import main
from rig.stack import clean_environment


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def headrace(capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch) -> Callable[..., Outcome]:
    """Runs the command in this process. Keywords are environment variables."""

    def run(*arguments: str, **variables: str) -> Outcome:
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", clean_environment(**variables))
            try:
                main(arguments)
                code = 0
            except SystemExit as exit:
                code = exit.code
        return Outcome(code, *capsys.readouterr())

    return run
