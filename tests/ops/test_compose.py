"""docker-compose.yml and the Dockerfile, checked without a Docker engine."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

import pytest
import yaml

from headrace import Client
from headrace.registry import text_tasks
from headrace_cli import services
from headrace_cli.main import main
from rig.stack import HEADRACE, MODEL, PATIENCE, Stack, clean_environment, free_port, redis_program, wait_for

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "ops" / "Dockerfile").read_text()
# As with no .env: each ${NAME:-default} is its default.
COMPOSE = yaml.safe_load(re.sub(r"\$\{\w+:?-([^}]*)\}", r"\1", (ROOT / "docker-compose.yml").read_text()))
SERVICES: dict[str, dict[str, Any]] = COMPOSE["services"]


def test_only_the_gateway_and_monitoring_are_published_and_only_on_loopback() -> None:
    assert {name: service["ports"] for name, service in SERVICES.items() if "ports" in service} == {
        "gateway": ["127.0.0.1:8000:8000"],
        "prometheus": ["127.0.0.1:9090:9090"],
        "grafana": ["127.0.0.1:3000:3000"],
    }


def test_it_needs_no_env_file_and_keeps_its_data_in_volumes() -> None:
    assert "${" not in str(COMPOSE)
    assert not any(file["required"] for service in SERVICES.values() for file in service.get("env_file", ()))
    mounted = {mount.partition(":")[0] for service in SERVICES.values() for mount in service.get("volumes", ())}
    bound = {source for source in mounted if source.startswith("./")}
    assert mounted - bound == set(COMPOSE["volumes"]) == {"redis", "models", "files", "prometheus"}
    assert all((ROOT / source).exists() for source in bound)


def test_the_monitoring_profile_finds_its_files_and_its_targets() -> None:
    prometheus, grafana = SERVICES["prometheus"], SERVICES["grafana"]
    assert prometheus["profiles"] == grafana["profiles"] == ["monitoring"]
    mounts = (mount.split(":") for service in (prometheus, grafana) for mount in service["volumes"])
    sources = {Path(target): ROOT / source for source, target, *_ in mounts}

    def inside(path: str | Path) -> Any:
        mount = next(it for it in sources if Path(path).is_relative_to(it))
        return yaml.safe_load((sources[mount] / Path(path).relative_to(mount)).read_text())

    config = inside("/etc/prometheus/prometheus.yml")
    assert all(inside(Path("/etc/prometheus", name))["groups"] for name in config["rule_files"])
    (scrape,) = config["scrape_configs"]
    assert scrape["static_configs"] == [{"targets": [f"gateway:{SERVICES['gateway']['ports'][0].split(':')[-1]}"]}]
    assert [scrape["authorization"]["credentials_file"]] == [config["target"] for config in prometheus["configs"]]
    (source,) = inside("/etc/grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://prometheus:{prometheus['ports'][0].split(':')[-1]}"
    (provider,) = inside("/etc/grafana/provisioning/dashboards/provider.yml")["providers"]
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home.parent == Path(provider["options"]["path"]) and inside(home)["panels"]


def test_the_image_is_not_root_and_names_extras_that_exist() -> None:
    assert re.findall(r"^USER (\S+)", DOCKERFILE, re.MULTILINE)[-1] not in ("0", "root")
    asked = re.findall(r"^ARG EXTRAS=(\S+)", DOCKERFILE, re.MULTILINE)
    asked += [args["EXTRAS"] for service in SERVICES.values() if (args := service.get("build", {}).get("args"))]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(",".join(asked).split(",")) <= set(extras)


@pytest.mark.parametrize("name", ["worker", "gpu-worker"])
def test_a_model_worker_and_the_graph_worker_cover_every_task(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    started = []
    monkeypatch.setattr(services, "start", lambda _, settings: started.append(settings))
    for service in (SERVICES["graph-worker"], SERVICES[name]):
        monkeypatch.setattr("os.environ", clean_environment(**service["environment"]))
        main(service["command"])
    assert sorted(task for settings in started for task in settings.task_names) == sorted(text_tasks())


@pytest.mark.usefixtures("needs_redis")
def test_its_very_commands_pass_their_health_checks_and_answer(stack: Stack) -> None:
    """Only the addresses change: each container's ports become free ones on loopback."""
    redis_port, gateway_port, checks = free_port(), free_port(), {}
    for name, service in SERVICES.items():
        if "profiles" in service:
            continue
        moved = {"6379": redis_port, "8000": gateway_port, "8001": free_port(), "0.0.0.0": "127.0.0.1"}
        moved |= {"//redis:": "//127.0.0.1:", "python": sys.executable, "redis-server": redis_program()}
        moved |= {"redis-cli": redis_program().removesuffix("server") + "cli"}

        def local(text: str, moved: dict[str, Any] = moved) -> str:
            return re.sub("|".join(map(re.escape, moved)), lambda match: str(moved[match[0]]), text)

        command = [local(word) for word in service["command"]]
        if name == "redis":
            command += ["--bind", "127.0.0.1", "--port", str(redis_port), "--dir", str(stack.directory)]
        env = {key: local(value) for key, value in service.get("environment", {}).items()}
        dot_env = {"HEADRACE_MODEL": MODEL, "HEADRACE_KV_CACHE_MB": "128"}
        process = stack.run(name, command if name == "redis" else [*HEADRACE, *command], env=dot_env | env)
        checks[process] = [local(word) for word in service["healthcheck"]["test"][1:]]

    for process, check in checks.items():

        def healthy(process: Any = process, check: list[str] = check) -> bool:
            assert process.alive, process.output
            return subprocess.run(check, capture_output=True).returncode == 0

        wait_for(healthy, f"{process.log.stem} to be healthy", seconds=500, every=0.5)

    prompts = ["Edges: A -> B: 1. What is the shortest path from A to B?", "Name a river."]
    with Client(f"http://127.0.0.1:{gateway_port}") as client:
        answer = client.wait(client.submit(prompts, max_tokens=4), PATIENCE)
    assert [(choice.task, choice.error) for choice in answer.choices] == [("graph", None), ("infobench", None)]
    assert not any("Redis has" in process.output for process in checks)  # no warning about durability
