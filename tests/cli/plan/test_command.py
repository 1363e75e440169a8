"""`headrace plan`, and the traces and devices that it reads."""

import json
from pathlib import Path

import msgspec
import pytest

from headrace_cli.failure import Exit
from headrace_cli.main import main
from headrace_cli.plan.inputs import read_device, read_trace
from headrace_planner.simulation import Arrival

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
TRACE = HEADER + "".join(f"{at / 4},{200 + 97 * at},{10 + at}\n" for at in range(40))


@pytest.fixture(autouse=True)
def _folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("trace.csv").write_text(TRACE)


def test_each_role_has_its_own_device_price_and_power(capsys: pytest.CaptureFixture[str]) -> None:
    Path("own.json").write_bytes(msgspec.json.encode(read_device("a100,price=1.5,watts=250", None)))
    devices = ["--device", "H100,price=10", "--decode-device", "own.json"]
    main(["plan", "trace.csv", "--seconds", "5", "--first-token", "0.5", *devices, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["simulated"], report["rate"], report["best"]) == (True, 4, "mixed")
    assert [(it["workers"], it["price"], it["watts"]) for it in report["clusters"]] == [
        ({"mixed": 1}, 10, 700),
        ({"mixed": 1}, 10, 700),
        ({"prefill": 1, "decode": 1}, 11.5, 950),
    ]


def test_the_text_and_the_plot_say_that_they_are_simulated(capsys: pytest.CaptureFixture[str]) -> None:
    main(["plan", "trace.csv", "--seconds", "5", "--layout", "split", "--plot", "load.svg"])
    text, picture = capsys.readouterr().out, Path("load.svg").read_text()
    assert text.startswith("Simulated: ") and "Cheapest: split, with 1 prefill + 1 decode." in text
    assert "Simulated: " in picture and "split: 1 prefill + 1 decode" in picture


def test_goals_out_of_reach_fail_with_what_was_reached(capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit, match="1"):
        main(["plan", "trace.csv", "--seconds", "5", "--gap", "0.001", "--layout", "mixed", "--max-workers", "4"])
    out, err = capsys.readouterr()
    assert "4 mixed" in out and "missed" in out and "no cluster of up to 4 workers" in err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", HEADER + "2023-11-16 23:59:59.5000000,1200,5\n2023-11-17 00:00:01.0000000,30,7\n"),
        ("a.csv", "Usage\n\noutput tokens;Time;prompt_tokens\r\n7;11.5;30.0\r\n0;11;9\r\n5;10;1 200\r\n"),
        ("a.csv", HEADER + '2024-01-01T01:00:00+01:00,"1,200",5\n2024-01-01T00:00:01.5Z,30,7\n'),
        ("a.csv", HEADER + "1700000000000,1.2E+03,5\n1700000001500,30,7\n"),
        (
            "a.jsonl",
            '{"time": 0, "input_tokens": 1200, "output_tokens": 5}\n'
            '{"time": 1.5, "input_tokens": 30, "output_tokens": 7}\n',
        ),
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(name: str, text: str) -> None:
    Path(name).write_text(text)
    assert read_trace(Path(name), None, None, print) == [Arrival(0, 1200, 5), Arrival(1.5, 30, 7)]


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (HEADER + "1,5,5\n2,1.000,5\n", [], "line 3: ContextTokens is '1.000'"),
        (HEADER + "1,5,-5\n", [], "line 2: GeneratedTokens is '-5'"),
        (HEADER + "01/02/2024 10:00,5,5\n", [], "line 2: TIMESTAMP is '01/02/2024 10:00'"),
        (HEADER + "1,5,5\n2024-01-01 10:00,5,5\n", [], "line 3: TIMESTAMP mixes seconds and times"),
        (HEADER + "1,5,5\n1,5,5\n", [], "arrive at one moment"),
        (HEADER + "1,5,0\n", [], "no request in it"),
        ("time,prompt_tokens\n1,5\n", [], "needs a column named GeneratedTokens"),
        (TRACE, ["--device", "h100,pages=100"], "does not fit the 1600"),
        (TRACE, ["--device", "h100,watts=-1"], "watts"),
        (TRACE, ["--device", "h100,cost=1"], "'cost=1'"),
        (TRACE, ["--device", "tpu"], "'tpu' is neither"),
        (TRACE, ["--device", "trace.csv"], "trace.csv is not a file from `headrace measure`"),
        (TRACE, ["--device", "l40s", "--model", "Qwen/Qwen3-32B"], "66 GB of weights"),
        (TRACE, ["--encoding", "utf-9"], "there is no encoding 'utf-9'"),
        (TRACE, ["--gap", "nan"], "'nan' is not a number above 0"),
        (TRACE, ["--plot", "nowhere/load.svg"], "a folder that exists"),
    ],
)
def test_bad_input_is_named(text: str, flags: list[str], cause: str, capsys: pytest.CaptureFixture[str]) -> None:
    Path("trace.csv").write_text(text)
    with pytest.raises(SystemExit) as exit:
        main(["plan", "trace.csv", *flags])
    assert exit.value.code == Exit.BAD_SETTING
    assert cause in capsys.readouterr().err
