"""What is printed stays plain in a pipe, and a user's text stays text everywhere."""

import io
import sys

import pytest

from headrace.terminal import show, table

TEXT = r"[bold]a[/] [/oops] :smile: \[x] http://a.example 12"


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


def test_a_pipe_gets_one_whole_plain_line_a_row(capsys: pytest.CaptureFixture[str], monkeypatch) -> None:
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    long = "word " * 5000 + "end"
    show(*table([{"id": "水", "jobs": 0, "note": long}, {"id": "a\n\x1b[2J\t", "jobs": "", "note": "b"}]), long)
    assert capsys.readouterr().out.splitlines() == [
        "ID            JOBS  NOTE",
        f"水            0     {long}",
        r"a\n\x1b[2J\t  -     b",
        long,
    ]


def test_a_terminal_interprets_nothing_in_a_users_text(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TERM", "xterm")
    show(*table([{"name": TEXT}]), TEXT, "\x1b]0;title\x07", file=(terminal := Terminal()))
    assert terminal.getvalue().splitlines() == ["\x1b[2mNAME\x1b[0m", TEXT, TEXT, r"\x1b]0;title\x07"]


def test_the_widest_column_is_cut_to_fit() -> None:
    lines = table([{"id": "abc", "model": "m " * 40, "state": "ready"}], 24)
    assert [line.plain for line in lines] == ["ID   MODEL         STATE", "abc  m m m m m m…  ready"]


def test_what_the_encoding_lacks_is_replaced(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    show("██░░ 水…")
    assert sys.stdout.buffer.getvalue() == b"##.. ?~\n"
