import pytest

from headrace_cli.run.progress import Progress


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
