"""Flags, variables, and what the command says of bad ones."""

import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version

import pytest

from headrace_cli import services
from headrace_cli.arguments import unknown_variables
from headrace_cli.failure import Exit
from headrace_cli.main import COMMANDS


@pytest.fixture
def started(monkeypatch: pytest.MonkeyPatch) -> list:
    """The settings of each service that would have started."""
    settings = []
    monkeypatch.setattr(services, "start", lambda _, given: settings.append(given))
    return settings


@pytest.mark.parametrize("command", COMMANDS)
def test_help(headrace: Callable, command: str) -> None:
    assert command in headrace().out
    outcome = headrace(command, "--help")
    assert outcome.code == 0
    usual = "--redis-url" if COMMANDS[command].extra else "--url"
    assert {"plan": "--first-token", "measure": "--threads"}.get(command, usual) in outcome.out


def test_version(headrace: Callable) -> None:
    assert headrace("--version").out == f"headrace {version('headrace')}\n"


_HELP = """
import contextlib, sys
from headrace_cli.main import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
print(*sys.modules, file=sys.stderr)
"""
_SLOW = {"fastapi", "huggingface_hub", "llvmlite", "matplotlib", "networkx", "redis", "tokenizers", "torch", "uvicorn"}


@pytest.mark.parametrize(
    ("commands", "spared"),
    [
        ([""], {"chardet", "rich"}),
        (["", "doctor"], {"asyncio", "httpx", "msgspec", "numpy", "pydantic"}),
        (["serve", "gateway", "worker", "aggregator", "controller", "measure"], {"httpx", "numpy"}),
        (["run", "drain", "status", "requests", "abort"], {"numpy", "pydantic"}),
        (["plan"], {"httpx", "pydantic"}),
    ],
)
def test_help_imports_nothing_slow(commands: list[str], spared: set[str]) -> None:
    ran = subprocess.run([sys.executable, "-c", _HELP, *commands], capture_output=True, text=True, check=True)
    assert ran.stdout.count("usage: headrace") == len(commands)
    assert set(ran.stderr.split()) & (_SLOW | spared) == set()


def test_variables_of_other_services_and_programs_are_left_alone(headrace: Callable, started: list) -> None:
    others = ("API_KEY", "WORKERS", "THREAD", "SERVICE_HOST", "PORT_8000_TCP", "REDIS_PORT", "VERSION")
    assert headrace("gateway", HEADRACE_PROT="", **{f"HEADRACE_{name}": "1" for name in others}).err == ""
    assert len(started) == 1


def test_what_kubernetes_says_of_a_service_named_headrace_is_no_setting(headrace: Callable, started: list) -> None:
    links = {"HEADRACE_PORT": "tcp://10.0.0.1:80", "HEADRACE_HEALTH_PORT": "tcp://[fd00::1]:80"}
    assert headrace("gateway", **links).err == headrace("aggregator", **links).err == ""
    assert (started[0].port, started[1].health_port) == (8000, None)


def test_a_flag_beats_its_variable_which_beats_the_chat_name(headrace: Callable, started: list) -> None:
    headrace("worker", CHAT_BATCH_MAX_SIZE="3")
    headrace("worker", CHAT_BATCH_MAX_SIZE="3", HEADRACE_BATCH_MAX_SIZE="2")
    headrace("worker", "--batch-max-size", "1", CHAT_BATCH_MAX_SIZE="3", HEADRACE_BATCH_MAX_SIZE="2")
    headrace("gateway", "--no-streaming", HEADRACE_STREAMING="true")
    assert [settings.batch_max_size for settings in started[:3]] == [3, 2, 1]
    assert started[3].streaming is False


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["worker", "--threads", "0"], {}, ["--threads", "HEADRACE_THREADS", "'0'"]),
        (["worker"], {"CHAT_BATCH_MAX_SIZE": "many"}, ["--batch-max-size", "'many'"]),
        (["worker", "--tasks", "graf"], {}, ["'graf'", "graph"]),
        (["worker", "--thread", "2"], {}, ["--thread;", "did you mean --threads?", "--help"]),
        (["gateway", "--api-key=s3cret"], {}, ["did you mean --api-keys?"]),
        (["status", "--ulr", "x"], {}, ["did you mean --url?"]),
        (["worker"], {"HEADRACE_MODLE": "s3cret"}, ["HEADRACE_MODLE", "did you mean HEADRACE_MODEL?"]),
        (["serve"], {"HEADRACE_REDIS_URI": "s3cret"}, ["did you mean HEADRACE_REDIS_URL?"]),
        (["requests"], {"HEADRACE_APIKEY": "s3cret"}, ["did you mean HEADRACE_API_KEY?"]),
        (["worker", "--device", "gpu"], {}, ["'gpu'", "cuda:N"]),
        (["serve", "--model", "one", "--model", "two"], {}, ["--model", "one and two", "serve --config FILE"]),
        (["doctor", "--model", "one", "--model", "two"], {}, ["one and two", "serve --config FILE"]),
        (["serve", "--served-model-name", "auto"], {}, ["--served-model-name", "not auto"]),
        (["gateway", "--host", "a..b"], {}, ["--host", "'a..b'"]),
        (["aggregator", "--data-dir", "~no-such-user/x"], {}, ["--data-dir", "~no-such-user"]),
        (["doctor", "--port", "http"], {}, ["--port", "'http'"]),
        (["doctor", "--url", "ftp://me:s3cret@host"], {}, ["http://", "ftp://host"]),
        (["gateway", "--api-keys", "acme:s3cret"], {}, ["--api-keys", "16 characters"]),
        (["aggregator", "--redis-url", "http://:s3cret@127.0.0.1"], {}, ["--redis-url", "redis://"]),
        (["aggregator", "--redis-url", "redis://:s3cret@127.0.0.1:port"], {}, ["--redis-url"]),
        (["serve", "--port", "0"], {}, ["--port"]),
        (["status", "--url", "no scheme"], {}, ["http://"]),
        (["sreve"], {}, ["'sreve'", "did you mean serve?"]),
    ],
)
def test_a_mistake_is_one_line_that_names_it_and_no_secret(
    headrace: Callable, started: list, arguments: list[str], variables: dict[str, str], words: list[str]
) -> None:
    outcome = headrace(*arguments, **variables)
    [line] = outcome.err.splitlines()
    assert (outcome.code, started) == (Exit.BAD_SETTING, [])
    assert [word for word in words if word not in line] == []
    assert "s3cret" not in line


def test_the_variables_of_every_service_are_known(monkeypatch: pytest.MonkeyPatch) -> None:
    names = {f"HEADRACE_{name}" for name in ("WORKERS", "PORT", "THREADS", "FEED_JOBS", "MIGRATION")}
    for name in names:
        monkeypatch.setenv(name, "1")
    assert names.isdisjoint(unknown_variables())
