"""Names, chat templates, and several models from --config."""

import json
import os

import httpx
import pytest

from headrace.settings.gateway import GatewaySettings
from headrace.settings.worker import WorkerSettings
from headrace_cli.failure import Exit
from headrace_cli.serve.config import apply_config
from headrace_cli.serve.workers import Pool, plan_model_workers, plan_other_workers, pools_of
from headrace_worker.engine.chat_template import read_template
from headrace_worker.engine.loading import host
from rig.stack import HEADRACE, PATIENCE, Served, clean_environment, free_port
from rig.tiny import tiny_model

TEMPLATE = "{% for it in messages %}[{{ it.content }}]{% endfor %}"


def pool(workers, **settings):
    return Pool(WorkerSettings(**{"name": "w", "tasks": "graph,chat", "device": "cpu"} | settings), workers, workers)


def shares(pools, cores, setting):
    return [[own.get(setting) for own in plan.values()] for plan in plan_model_workers(pools, cores)]


def test_cores_are_divided_among_model_workers():
    assert plan_other_workers(pool(3).settings)["w-graph"]["tasks"] == "graph"
    assert plan_model_workers([pool(3)], cores=8) == [
        {
            "w-1": {"tasks": "chat", "threads": "3"},
            "w-2": {"tasks": "chat", "threads": "3"},
            "w-3": {"tasks": "chat", "threads": "2"},
        }
    ]
    assert shares([pool(2)], 1, "threads") == [["1", "1"]]


def test_models_share_the_cores_and_each_devices_memory(monkeypatch):
    remote = pool(1, engine="remote", upstream_url="http://127.0.0.1/v1")
    pools = [pool(2), pool(1, threads=9), remote, pool(1)]
    assert [[*plan] for plan in plan_model_workers(pools, 16)] == [["w-1", "w-2"], ["w-3"], ["w-4"], ["w-5"]]
    assert shares(pools, 16, "threads") == [["3", "2"], ["9"], [None], ["2"]]
    assert shares(pools, 16, "memory_share") == [["0.25", "0.25"], ["0.25"], [None], ["0.25"]]
    monkeypatch.setattr(host, "_accelerators", lambda: (2, False))
    assert shares([pool(1, device="auto"), pool(1, device="cuda"), pool(1)], 8, "memory_share") == [["1.0"]] * 3
    assert shares([pool(1, device="cuda:0")] * 2, 8, "memory_share") == [["0.5"]] * 2


def test_a_table_wins_over_a_flag_and_a_flag_over_the_top_of_the_file(tmp_path, monkeypatch):
    (file := tmp_path / "h.toml").write_text("""
        port = 9000
        step_tokens = 1
        max-model-len = 100
        streaming = false
        tasks = ["graph", "chat"]
        [[models]]
        model = "./here"
        max-model-len = 300
        workers = "1:3"
        [[models]]
        model = "org/name"
    """)
    monkeypatch.setattr(os, "environ", clean_environment(HEADRACE_CONFIG=str(file), HEADRACE_MAX_MODEL_LEN="200"))
    found = [(it.settings.model, it.settings.max_model_len, it.most, it.tasks) for it in pools_of(apply_config())]
    assert found == [(str(tmp_path / "here"), 300, 3, ["chat"]), ("org/name", 200, 1, ["chat"])]
    assert (GatewaySettings().port, GatewaySettings().streaming, WorkerSettings().step_tokens) == (9000, False, 1)


@pytest.mark.parametrize(
    ("text", "given", "name"),
    [
        ('[[models]]\nmodel = "./here"', "", "./here"),
        ('model = "./here"', "", "./here"),
        ('model = "./here"', "org/name", "org/name"),
    ],
)
def test_a_path_in_the_file_names_its_model_as_it_is_written(tmp_path, monkeypatch, text, given, name):
    (file := tmp_path / "h.toml").write_text(text)
    monkeypatch.setattr(os, "environ", clean_environment(HEADRACE_CONFIG=str(file), HEADRACE_MODEL=given))
    [only] = pools_of(apply_config())
    assert (only.settings.served_name, only.settings.model) == (name, given or str(tmp_path / "here"))


@pytest.mark.parametrize(
    ("line", "words"), [('draft-model = "b"', "a draft model"), ('chat-template = "t.jinja"', "needs the model's")]
)
def test_doctor_refuses_what_a_remote_worker_would(headrace, tmp_path, line, words):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    remote = 'engine = "remote"\nupstream-url = "http://127.0.0.1/v1"\nupstream-tokenizer = "none"'
    (file := tmp_path / "h.toml").write_text(f'[[models]]\nmodel = "a"\n{remote}\n{line}')
    own = {"HEADRACE_PORT": str(free_port()), "HEADRACE_DATA_DIR": str(tmp_path)}
    outcome = headrace("doctor", "--json", "--config", str(file), **own)
    assert outcome.code == Exit.FAILED and words in outcome.out


def test_a_gateway_with_its_workers_settings_defaults_to_their_name():
    assert GatewaySettings(model="/a/folder", served_model_name="ours").model == "ours"


@pytest.mark.parametrize("command", ["serve", "doctor"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot be read: No such file"),
        ("port: 1", "is not TOML"),
        ("prot = 1", "did you mean port?"),
        ("health-port = 1", "health-port is no setting"),
        ('model = ["a", "b"]', "begin each model with [[models]]"),
        ('[models]\nmodel = "a"', "begin each with [[models]]"),
        ("threads = {a = 1}", "must be a text"),
        ("kv-cache-mb = 1\nkv_cache_mb = 2", "twice"),
        ("[[models]]\nthreads = 1", "model 1 needs a line"),
        ('[[models]]\nmodel = "a"\nport = 1', "port of model 1 holds for all models"),
        ('[[models]]\nmodel = "a"\n[[models]]\nmodel = "b"\nthreads = 0', "model 2 of --config: --threads"),
        ('[[models]]\nmodel = "a"\n[[models]]\nmodel = "b"\nserved-model-name = "a"', "two models named a"),
        ('model = "a"\n[[models]]\nmodel = "b"', "give --model (HEADRACE_MODEL) only in those tables"),
    ],
)
def test_a_bad_file_is_one_line(headrace, tmp_path, command, text, words):
    if text:
        (tmp_path / "h.toml").write_text(text)
    own = {"HEADRACE_PORT": str(free_port()), "HEADRACE_DATA_DIR": str(tmp_path)}
    outcome = headrace(command, "--config", str(tmp_path / "h.toml"), **own)
    assert outcome.code == Exit.BAD_SETTING and words in outcome.err and outcome.err.count("\n") == 1


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "cannot be read"),
        (b"\xff\xfe", "UTF-8"),
        (b"x" * (2 << 20), "more than 1048576 bytes"),
        (b"\n{% for it in messages %}{{ it.content }", "not Jinja, at line 2"),
        (b"{{ raise_exception('system first') }}", "system first"),
        (b"{{ 1 // 0 }}", "fails on one user message"),
        (b"{{ .Prompt }}", "not Jinja"),  # Ollama's
        (b"", "leaves the user's message out"),
        (json.dumps({"chat_template": TEMPLATE}).encode(), "is JSON"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_bad_template_is_refused_before_any_model_is_looked_for(headrace, tmp_path, data, words):
    if data is not None:
        (tmp_path / "t.jinja").write_bytes(data)
    given = ("--model", str(tmp_path / "absent"), "--chat-template", str(tmp_path / "t.jinja"))
    own = {"HEADRACE_PORT": str(free_port()), "HEADRACE_DATA_DIR": str(tmp_path)}
    for command in ("serve", "worker"):
        outcome = headrace(command, *given, HEADRACE_REDIS_URL=f"unix://{tmp_path}/absent.sock", **own)
        assert outcome.code == Exit.BAD_SETTING and "--chat-template" in outcome.err and words in outcome.err
    outcome = headrace("doctor", "--json", *given, **own)
    assert outcome.code == Exit.FAILED and words in outcome.out


def test_a_template_may_loop_over_tools_and_documents_that_are_not_given(tmp_path):
    template = "{% for it in tools %}{{ it }}{% endfor %}{{ documents | length }}" + TEMPLATE
    (tmp_path / "t.jinja").write_text(template)
    assert read_template(tmp_path / "t.jinja") == template


def test_two_models_are_served_as_doctor_foresees(stack, headrace, tmp_path):
    tiny_model(tmp_path / "one"), tiny_model(tmp_path / "two", seed=1)
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    port = free_port()
    (file := tmp_path / "h.toml").write_text(f"""
        port = {port}
        data-dir = "data"
        tasks = "chat"
        [[models]]
        model = "./one"
        served-model-name = "zebra"
        [[models]]
        model = "./two"
        served-model-name = "aardvark"
        chat-template = "own.jinja"
        max-model-len = 128
    """)
    foreseen = [it["text"] for it in json.loads(headrace("doctor", "--json", "--config", str(file)).out)["findings"]]
    serve = stack.run("serve", [*HEADRACE, "serve", "--config", str(file)], f"http://127.0.0.1:{port}", Served).ready()

    with httpx.Client(base_url=serve.url, timeout=PATIENCE, trust_env=False) as client:
        listed = client.get("/v1/models").json()["data"]
        assert [(it["id"], it["max_model_len"]) for it in listed] == [("zebra", 512), ("aardvark", 128)]
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
        replies = [client.post("/v1/chat/completions", json=chat | {"model": it}).json() for it in ("auto", "aardvark")]
        assert [(it["model"], it["usage"]["prompt_tokens"]) for it in replies] == [("zebra", 21), ("aardvark", 4)]
        found = [it["text"] for it in client.get("/v1/doctor").json()["findings"]]
    for name in ("zebra", "aardvark"):
        running = [text.partition(": ")[2] for text in found if text.startswith(f"{name} on ")]
        assert len(running) == 2 and all(f"{name}: {text}" in foreseen for text in running)
    assert any("2 workers can take" in text for text in foreseen)
