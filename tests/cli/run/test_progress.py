import io
import os
import re
import sys

import pytest

from headrace.client.bulk.progress import Progress


def test_the_rate_leaves_out_an_earlier_runs_rows_and_follows_a_slowdown(capsys: pytest.CaptureFixture[str]) -> None:
    progress = Progress(100_000)
    progress.update(50_000, 0, now=0)
    progress.update(50_001, 0, now=1)
    progress.update(52_000, 3, now=100)
    progress.update(52_200, 3, now=300)
    assert capsys.readouterr().err.splitlines() == [
        "50,000/100,000 rows",
        "52,000/100,000 rows, 3 failed, 20 rows/s, 40 min 0 s left",
        "52,200/100,000 rows, 3 failed, 3,600 rows/h, 13 h 16 min left",
    ]
    assert progress.computed == (2200, 300)


def test_a_terminal_gets_a_bar_that_makes_way_for_messages(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    progress = Progress(10)
    progress.update(1, 0, now=0)
    progress.say("[red]waiting")
    progress.update(5, 1, now=1)
    shown = terminal.getvalue()
    assert re.search(r"━.* 1/10 rows.*\x1b\[2K\[red]waiting\n.*━.* 5/10 rows, 1 failed", shown, re.DOTALL)
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # the cursor is visible, whatever ends the run
    progress.clear()
    assert terminal.getvalue().endswith("\x1b[2K")


def test_a_run_outlives_the_reader_of_its_progress(monkeypatch: pytest.MonkeyPatch) -> None:
    read_end, write_end = os.pipe()
    os.close(read_end)
    with io.TextIOWrapper(io.FileIO(write_end, "w"), write_through=True) as pipe:
        monkeypatch.setattr(sys, "stderr", pipe)
        progress = Progress(10)
        progress.update(1, 0)
        progress.say("unread")
