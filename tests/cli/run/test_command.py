"""The whole command, against a gateway with a toy model. Each of the model's tokens is on record."""

import csv
import gzip
import json
import os
import random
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
from rig.toy import MODEL, SAY, toy_text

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


def test_an_update_computes_only_the_rows_that_changed(run, server: Server) -> None:
    save(texts := [f"row {number}" for number in range(100)])
    assert run(*LABEL, "--update")[::2] == (0, 100)
    texts[:10] = [f"edited {number}" for number in range(10)]
    texts += [f"added {number}" for number in range(5)]
    random.Random(0).shuffle(texts)
    save(texts)  # which gives them other ids too
    assert "with --update" in run(*LABEL).said
    assert run(*LABEL, "--update")[::2] == (0, 15)
    assert (column("answer"), server.get("/v1/batches")[0]["request_counts"]["total"]) == (labels(texts), 15)

    save(texts := texts[:3])
    Path("out.csv").write_text("corrected")
    assert "was edited" in run(*LABEL, "--update").said
    assert (run(*LABEL, "--update", "--overwrite")[::2], column("answer")) == ((0, 0), labels(texts))
    assert run(*LABEL, "--update", "--seed", "1")[::2] == (0, 3)


def test_an_update_reuses_no_answer_of_another_model_or_of_a_run_that_kept_none(run, monkeypatch) -> None:
    run(*LABEL)
    monkeypatch.setattr(batches.Batches, "model", lambda *_: "newer")
    assert run(*LABEL, "--update")[::2] == (0, 6)
    (FOLDER / "state.sqlite").unlink()
    assert "there are none; give --overwrite" in run(*LABEL, "--update").said


@pytest.mark.parametrize(("flags", "tokens"), [([], 2), (["--seed", "1"], 2), (["--temperature", "1"], 5)])
def test_equal_prompts_are_computed_once_unless_they_are_sampled(run, flags: list[str], tokens: int) -> None:
    save(texts := ["b", "a", "b", "b", "a"])
    flags = ["--temperature", "1"] * bool(flags) + flags
    assert (run(*LABEL, *flags)[::2], column("answer")) == ((0, tokens), labels(texts))
    save(["b", *texts])
    assert run(*LABEL, *flags, "--update").tokens == (tokens == 5)


def test_rows_that_begin_alike_are_sent_together_even_in_small_batches(run, monkeypatch: pytest.MonkeyPatch) -> None:
    sent, upload = [], batches.Batches.upload

    def record(self: batches.Batches, path: Path) -> str:
        sent.append({json.loads(line)["body"]["prompt"].split()[1] for line in path.read_text().splitlines()})
        return upload(self, path)

    monkeypatch.setattr(batches.Batches, "upload", record)
    monkeypatch.setattr(connection, "Batches", partial(batches.Batches, part_rows=3))
    save(texts := [f"{document} {question}" for question in range(3) for document in ("mill", "weir")])
    assert (run(*LABEL).code, sent, column("answer")) == (0, [{"mill"}, {"weir"}], labels(texts))


def test_a_schema_gives_typed_columns_and_a_retry_gives_cut_json_more_tokens(run) -> None:
    schema = {"type": "object", "properties": {"n": {"type": "integer"}, "tags": {"type": "array"}}}
    answers = [{"n": 1}, {"n": 2, "tags": ["long enough to be cut"]}]
    Path("in.jsonl").write_text("".join(json.dumps(SAY + json.dumps(it)) + "\n" for it in answers))
    command = ("in.jsonl", "-o", "out.jsonl", "--schema", json.dumps(schema), "--max-tokens")

    def written() -> list[tuple]:
        return [
            (it["n"], it["tags"], it["error"]) for it in map(json.loads, Path("out.jsonl").read_text().splitlines())
        ]

    assert run(*command, "20").code == Exit.FAILED
    assert written() == [(1, None, None), (None, None, "its answer was cut short; allow it more tokens")]
    assert "--max-tokens has changed" in run(*command, "10", "--retry-failed").said
    assert run(*command, "60", "--retry-failed")[::2] == (0, len(json.dumps(answers[1])) + 1)
    assert written() == [(1, None, None), (2, answers[1]["tags"], None)]
    assert run(*command, "60", "--update")[::2] == (0, 0)


def test_a_reply_that_misses_its_schema_fails_with_the_servers_reason(run) -> None:
    save(["7", "13"])
    schema = json.dumps({"type": "integer", "not": {"const": 13}})
    ran = run("in.csv", "-o", "out.csv", "--template", SAY + "{text}", "--schema", schema, "--max-tokens", "9")
    assert (ran.code, column("answer"), column("finish_reason")) == (Exit.FAILED, ["7", "13"], ["stop", "error"])
    assert "line 3: the reply does not fit its schema" in ran.said


def test_a_gzipped_file_is_answered_on_standard_output_with_a_system_message(run, headrace, server: Server) -> None:
    Path("in.csv.gz").write_bytes(packed := gzip.compress("id;text\n1;mill\n".encode("utf-16")))
    command = ("in.csv.gz", "-o", "-", "--template", "{text}", "--system", "Be brief.", "--max-tokens", "2")
    ran = headrace("run", *command, "--url", server.url, XDG_CACHE_HOME="cache")
    answer = toy_text("[system]Be brief.[user]mill[assistant]", 2)
    assert ran.out.splitlines() == ["id,text,answer,task,finish_reason,error", f"1,mill,{answer},chat,length,"]
    assert "Wrote 1 row" in ran.err and not any(Path("cache/headrace/runs").iterdir())
    Path("in.csv.gz").write_bytes(packed[:-5])
    assert "in.csv.gz: it is damaged" in run(*command).said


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
    hidden = ["torch", "pydantic", "pydantic_settings", "redis", "openpyxl", "pyarrow"]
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
    steps = [(state.State, name) for name in ("record", "save_part", "store", "delete_part", "_run")] + [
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


def test_an_update_of_an_unfinished_run_keeps_what_its_batch_had_done(run, half_done) -> None:
    half_done[0].kill()
    Path("in.json").write_text(json.dumps([{"prompt": text, "max_tokens": 1} for text in ["new", *TEXTS[:3]]]))
    ran = run("in.json", "-o", "out.csv", *PLAIN, "--update")
    assert (ran.code, "Unchanged since the last run: 3 rows" in ran.said) == (0, True)
    assert column("answer") == [toy_text(text, 1) for text in ["new", *TEXTS[:3]]]


def test_cancelling_on_the_server_writes_what_is_done(half_done, server: Server) -> None:
    process, batch, finish = half_done
    httpx.post(f"{server.url}/v1/batches/{batch}/cancel", trust_env=False).raise_for_status()
    assert process.wait() == Exit.FAILED
    assert ["cancelled" in error for error in column("error")] == [False] * 3 + [True] * 3
    finish()
    assert server.get("/v1/batches")[0]["request_counts"]["total"] == 3


def test_a_run_to_standard_output_carries_on_after_a_cancelled_batch(run, server: Server, monkeypatch) -> None:
    def cancelled(self: batches.Batches, file: str) -> dict:
        self.cancel((batch := create(self, file))["id"])
        return batch

    save(["", "mill"])
    os.environ["XDG_CACHE_HOME"], create = "cache", batches.Batches.create
    server.worker.gate.hold(0)
    with monkeypatch.context() as patch:
        patch.setattr(batches.Batches, "create", cancelled)
        assert "its batch was cancelled" in run(*LABEL, "-o", "-").said
    server.worker.gate.open()
    assert "Carrying on" in run(*LABEL, "-o", "-").said


def test_a_batch_that_the_server_lost_is_sent_again_but_never_to_another_server(run) -> None:
    run(*LABEL, "--limit", "1")
    with state.opened(Path("out.csv")) as kept:
        kept.save_part(state.Part("file-0", "", 1, 5, "batch_0"))
    assert "leave out --url" in run(*LABEL).said
    with state.opened(Path("out.csv")) as kept:
        kept.save_part(state.Part("file-0", os.environ["HEADRACE_URL"], 1, 5, "batch_0"))
    assert run(*LABEL)[::2] == (0, 5)
