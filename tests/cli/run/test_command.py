"""The whole command, against a gateway with a toy model. Each of the model's tokens is on record."""

import csv
import json
import os
import signal
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest

from headrace import Client
from headrace.client.bulk import batches
from headrace.tables import state
from headrace_cli.failure import Exit
from headrace_cli.main import main
from headrace_cli.run import server as connection
from rig.deployment import Deployment, Worker
from rig.stack import HEADRACE, Stack, clean_environment, wait_for
from rig.toy import MODEL, toy_text

PLAIN = ("--task", "completion")
LABEL = ("in.csv", "-o", "out.csv", "--template", "Label: {text}", "--max-tokens", "1", *PLAIN)
TEXTS = [f"row {number}" for number in range(6)]
FOLDER = state.folder_for(Path("out.csv"))


class Ran(NamedTuple):
    code: int
    said: str
    tokens: int  # that the model generated meanwhile


class Server(NamedTuple):
    url: str
    worker: Worker

    def get(self, path: str) -> list[dict]:
        return httpx.get(self.url + path, verify=False, trust_env=False).json()["data"]

    @property
    def tokens(self) -> int:
        return len(self.worker.gate.passed())


@pytest.fixture(scope="module")
def server(needs_redis: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    folder = tmp_path_factory.mktemp("run")
    with Stack(folder, lease_seconds=120) as stack:  # no takeover, so no token is generated twice
        redis = stack.redis(appendonly="no")
        aggregator, gateway = stack.aggregator(data_dir=folder), stack.gateway(model=MODEL, data_dir=folder)
        with Client(gateway.url) as client:
            worker = Deployment(stack, gateway, client, redis).worker()
        for process in (aggregator, gateway, worker):
            process.ready()
        yield Server(gateway.url, worker)


@pytest.fixture
def run(server: Server, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys) -> Iterator[Callable[..., Ran]]:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", clean_environment(HEADRACE_URL=server.url))
    save(TEXTS)

    def run(*arguments: str) -> Ran:
        before, code = server.tokens, 0
        try:
            main(["run", *arguments])
        except SystemExit as exit:
            code = exit.code
        return Ran(code, "".join(capsys.readouterr()), server.tokens - before)

    yield run
    server.worker.gate.open()


def save(texts: list[str]) -> None:
    Path("in.csv").write_text("id,text\n" + "".join(f"0{number},{text}\n" for number, text in enumerate(texts)))


def column(name: str) -> list[str]:
    with open("out.csv", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def labels(texts: list[str]) -> list[str]:
    return [toy_text(f"Label: {text}", 1) for text in texts]


def test_a_preview_then_the_full_run_then_the_same_again_compute_each_row_once(run, server: Server) -> None:
    files = server.get("/v1/files")
    assert run(*LABEL, "--limit", "2", "--template", "First try: {text}").code == 0
    preview = run(*LABEL, "--limit", "2")
    assert (preview.tokens, column("answer")) == (2, labels(TEXTS[:2]))
    assert "all 6 rows" in preview.said

    full = run(*LABEL)
    assert (full.code, full.tokens, column("answer")) == (0, 4, labels(TEXTS))
    assert (column("id")[0], column("task")[0], column("finish_reason")[0]) == ("00", "completion", "length")
    assert server.get("/v1/files") == files

    again = run(*LABEL)
    assert (again.code, again.tokens, "already complete" in again.said) == (0, 0, True)
    assert run(*LABEL, "--overwrite").tokens == 6


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["--template", "Other: {text}"], '--template has changed: it was "Label: {text}"'),
        (["--seed", "1"], "--seed has changed"),
        (["--limit", "1"], "--limit"),
        ([], "in.csv has changed"),
    ],
)
def test_a_change_is_refused_by_name_and_nothing_is_lost(run, change: list[str], named: str) -> None:
    run(*LABEL)
    if not change:
        save(TEXTS[::-1])
    refused = run(*LABEL, *change)
    assert (refused.code, named in refused.said, column("answer")) == (Exit.BAD_SETTING, True, labels(TEXTS))


def test_another_default_model_on_the_server_is_a_change(run, monkeypatch: pytest.MonkeyPatch) -> None:
    run(*LABEL)
    assert f"the models are: {MODEL}" in run(*LABEL, "--model", "absent").said
    monkeypatch.setattr(batches.Batches, "model", lambda *_: "newer")
    assert f'--model has changed: it was "{MODEL}", and is "newer"' in run(*LABEL).said


def test_failed_rows_are_reported_and_only_they_run_again(run) -> None:
    save(["fine", "", "too, many", "x" * 200_000, "good"])
    first = run(*LABEL)
    assert (first.code, first.tokens) == (Exit.FAILED, 2)
    assert [bool(error) for error in column("error")] == [False, True, True, True, False]
    assert "line 3: it has nothing in text" in first.said and "3 of 5 rows failed" in first.said
    assert run(*LABEL)[::2] == (Exit.FAILED, 0)

    save(["changed", "a", "b", "c", "good"])
    assert "in.csv has changed" in run(*LABEL, "--retry-failed").said
    save(mended := ["fine", "a", "b", "c", "good"])
    assert run(*LABEL, "--retry-failed")[::2] == (0, 3)
    assert column("answer") == labels(mended)


def test_no_file_is_replaced_but_the_runs_own(run) -> None:
    os.link("in.csv", "link.csv")
    assert "is the input" in run(*LABEL, "-o", "link.csv", "--overwrite").said
    Path("out.csv").write_text("mine")
    assert "out.csv exists" in run(*LABEL).said
    assert not FOLDER.exists()

    assert run(*LABEL, "--limit", "1", "--overwrite").code == 0
    Path("out.csv").write_text("corrected")
    assert "was edited" in run(*LABEL).said
    assert Path("out.csv").read_text() == "corrected"


def test_a_csv_is_written_for_excel_on_request_and_an_input_from_excel_suggests_it(run) -> None:
    Path("in.csv").write_text("id;text\n1;café, noir\n", encoding="cp1252")
    assert "give --excel" in run(*LABEL, "--limit", "1").said
    assert Path("out.csv").read_text(encoding="utf-8").startswith("id,text,answer,")
    ran = run(*LABEL, "--excel")
    assert (ran.code, ran.tokens, "--excel" in ran.said) == (0, 0, False)
    written = Path("out.csv").read_text(encoding="utf-8")
    assert written.startswith("\ufeffid;text;answer;task;finish_reason;error\n1;café, noir;")


def test_a_pipe_is_read_as_the_flags_say(run) -> None:
    read_end, write_end = os.pipe()
    with open(read_end), open(write_end, "wb") as pipe:
        pipe.write("Привет\n".encode("cp1251"))
        pipe.close()
        assert run(f"/dev/fd/{read_end}", *LABEL[1:], "--encoding", "cp1251", "--no-header").code == 0
    assert (column("text"), column("error")) == (["Привет"], [""])
    assert "--sheet is for xlsx" in run(*LABEL, "--sheet", "May").said


def test_progress_of_another_format_is_left_alone(run) -> None:
    run(*LABEL, "--limit", "1")
    with closing(sqlite3.connect(FOLDER / "state.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "has format 99" in run(*LABEL).said
    assert FOLDER.exists()


def test_prompts_and_conversations_come_back_in_order_from_many_batches(run, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(connection, "Batches", partial(batches.Batches, part_rows=2))
    prompts = [{"prompt": text, "task": "completion"} for text in TEXTS]
    chats = [{"body": {"messages": [{"role": "user", "content": text}]}} for text in TEXTS]
    rows = [row for pair in zip(prompts, chats, strict=True) for row in pair]
    Path("in.json").write_text(json.dumps(rows))
    assert run("in.json", "-o", "out.csv", "--max-tokens", "3")[::2] == (0, 36)
    assert column("answer") == [toy_text(each, 3) for text in TEXTS for each in (text, f"[user]{text}[assistant]")]


def test_a_plain_install_is_enough_with_a_url_and_names_any_extra_it_needs(run, server: Server, stack: Stack) -> None:
    hidden = ["torch", "pydantic", "pydantic_settings", "msgspec", "redis", "openpyxl", "pyarrow"]
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import headrace_cli.__main__"
    plain = [sys.executable, "-c", script, "run", *LABEL]
    for extra, flags in {"serve": [], "xlsx": ["--url", server.url, "-o", "out.xlsx"]}.items():
        process = stack.run(extra, [*plain, *flags])
        assert (process.wait(), f"'headrace[{extra}]'" in process.output) == (Exit.MISSING_EXTRA, True)
    assert stack.run("plain", [*plain, "--url", server.url]).wait() == 0
    assert column("answer") == labels(TEXTS)


def test_rows_that_have_no_worker_are_said_to_wait_once(run, server: Server, stack: Stack) -> None:
    with Client(server.url) as client:
        client.drain(server.worker.name)
        try:
            wait_for(lambda: client.drain(server.worker.name, None)["drained"], "the drain")
            process = stack.run("run", [*HEADRACE, "run", *LABEL, "--url", server.url])
            wait_for(lambda: "is draining" in process.output, "the warning")
        finally:
            client.drain(server.worker.name, False)
    assert (process.wait(), process.output.count("is draining"), column("answer")) == (0, 1, labels(TEXTS))


class Crash(BaseException):
    pass


def test_a_crash_before_any_write_costs_no_row(run, server: Server, monkeypatch: pytest.MonkeyPatch) -> None:
    steps = [(state.State, name) for name in ("record", "save_part", "store", "delete_part", "forget_rows")] + [
        (Path, "replace")
    ]
    for fatal in count():
        calls, before, output = count(), server.tokens, f"out-{fatal}.csv"
        with monkeypatch.context() as patch:
            for owner, name in steps:

                def step(*args, real=getattr(owner, name), calls=calls, fatal=fatal, **keywords):  # noqa: B008
                    if next(calls) == fatal:
                        raise Crash
                    return real(*args, **keywords)

                patch.setattr(owner, name, step)
            try:
                run(*LABEL, "-o", output)
                break
            except Crash:
                pass
        assert run(*LABEL, "-o", output).code == 0
        Path(output).rename("out.csv")
        assert (column("answer"), server.tokens - before) == (labels(TEXTS), 6), f"after step {fatal}"
    assert fatal >= len(steps)


@pytest.fixture
def half_done(run, server: Server, stack: Stack):
    """A process whose first three rows are finished, and whose last three cannot finish."""
    rows = [{"prompt": text, "max_tokens": 1 + (number >= 3)} for number, text in enumerate(TEXTS)]
    Path("in.json").write_text(json.dumps(rows))
    server.worker.gate.hold(1)
    before, arguments = server.tokens, ["in.json", "-o", "out.csv", *PLAIN]
    process = stack.run("run", [*HEADRACE, "run", *arguments, "--url", server.url])

    def batch() -> str | None:
        running = (each for each in server.get("/v1/batches") if each["status"] == "in_progress")
        return next((each["id"] for each in running if each["request_counts"]["completed"] == 3), None)

    id = wait_for(batch, "three rows")

    def finish() -> int:
        server.worker.gate.open()
        assert run(*arguments).code == 0
        assert column("answer") == [toy_text(row["prompt"], row["max_tokens"]) for row in rows]
        return server.tokens - before

    return process, id, finish


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_same_command_carries_on_after_a_signal(run, half_done, number: signal.Signals) -> None:
    process, _, finish = half_done
    assert "another `headrace run`" in run("in.json", "-o", "out.csv").said
    process.send(number)
    assert process.wait() == (-number if number == signal.SIGKILL else Exit.INTERRUPTED)
    assert "Traceback" not in process.output and not Path("out.csv").exists()
    assert "--task has changed" in run("in.json", "-o", "out.csv").said
    assert finish() == 9


def test_cancelling_on_the_server_writes_what_is_done(half_done, server: Server) -> None:
    process, batch, finish = half_done
    httpx.post(f"{server.url}/v1/batches/{batch}/cancel", trust_env=False).raise_for_status()
    assert process.wait() == Exit.FAILED
    assert ["cancelled" in error for error in column("error")] == [False] * 3 + [True] * 3
    finish()
    assert server.get("/v1/batches")[0]["request_counts"]["total"] == 3


def test_a_batch_that_the_server_lost_is_sent_again_but_never_to_another_server(run) -> None:
    run(*LABEL, "--limit", "1")
    with state.opened(Path("out.csv")) as kept:
        kept.save_part(state.Part("file-0", "", 1, 5, "batch_0"))
    assert "leave out --url" in run(*LABEL).said
    with state.opened(Path("out.csv")) as kept:
        kept.save_part(state.Part("file-0", os.environ["HEADRACE_URL"], 1, 5, "batch_0"))
    assert run(*LABEL)[::2] == (0, 5)
