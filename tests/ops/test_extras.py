"""Each extra is enough for its commands. Whatever it would not install is hidden from a fresh interpreter."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from headrace_cli.failure import Exit
from rig.stack import Stack, clean_environment

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def installed_by(extra: str) -> set[str]:
    seen, wanted = set(), [("headrace", ""), ("headrace", extra)]
    while wanted:
        name, extra = item = wanted.pop()
        if item not in seen:
            seen.add(item)
            own = PROJECT["optional-dependencies"][extra] if name == "headrace" and extra else PROJECT["dependencies"]
            for need in map(Requirement, own if name == "headrace" else metadata.requires(name) or ()):
                if not need.marker or need.marker.evaluate({"extra": extra}):
                    wanted += [(canonicalize_name(need.name), each) for each in ("", *need.extras)]
    return {name for name, _ in seen}


@pytest.fixture(scope="module")
def owners() -> dict[str, set[str]]:
    return {module: set(map(canonicalize_name, names)) for module, names in metadata.packages_distributions().items()}


def run_with(extra: str, owners: dict[str, set[str]], code: str) -> subprocess.CompletedProcess[str]:
    present = installed_by(extra)
    assert "torch" not in present
    hidden = [module for module, names in owners.items() if not names & present]
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden})); {code}"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=clean_environment())


@pytest.mark.parametrize(
    ("extra", "modules"),
    [
        ("", "headrace.client.synchronous, headrace.client.asynchronous, headrace_cli.operate.command"),
        ("graph", "headrace_cli.services, headrace_worker.main, headrace_worker.tasks.graph"),
        ("remote", "headrace_worker.main, headrace_worker.engine.remote.engine, headrace_worker.tasks.mmlu"),
        ("gateway", "headrace_cli.services, headrace_gateway.main, headrace_aggregator.main"),
    ],
)
def test_an_extra_without_torch_is_enough(extra: str, modules: str, owners: dict[str, set[str]]) -> None:
    ran = run_with(extra, owners, f"import {modules}")
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize(
    ("extra", "arguments", "wanted"),
    [
        ("service", ["worker", "--tasks", "graph"], "graph"),
        ("service", ["worker", "--engine", "remote", "--upstream-url", "http://127.0.0.1:1/v1"], "remote"),
        ("", ["doctor"], "service"),
    ],
)
def test_a_command_names_the_least_extra_that_it_lacks(
    extra: str, arguments: list[str], wanted: str, owners: dict[str, set[str]]
) -> None:
    arguments = [*arguments, "--redis-url", "unix:///absent.sock"]
    ran = run_with(extra, owners, f"import headrace_cli.main as cli; cli.main({arguments})")
    [line] = ran.stderr.splitlines()
    assert ran.returncode == Exit.MISSING_EXTRA and f"pip install 'headrace[{wanted}]'" in line


def test_a_plain_install_asks_a_gateway_for_a_diagnosis(owners: dict[str, set[str]], stack: Stack) -> None:
    stack.fake_redis()
    arguments = ["doctor", "--url", stack.gateway().ready().url]
    ran = run_with("", owners, f"import headrace_cli.main as cli; cli.main({arguments})")
    assert (ran.returncode, ran.stderr) == (Exit.FAILED, "")
    assert "fakeredis holds the queue" in ran.stdout and "headrace aggregator --redis-url" in ran.stdout


def test_a_plain_install_names_the_extra_that_a_command_needs(owners: dict[str, set[str]]) -> None:
    ran = run_with("", owners, "import headrace_cli.main as cli; cli.main(['gateway', '--help'])")
    assert ran.returncode == Exit.MISSING_EXTRA
    assert '"gateway" extra' in ran.stderr
