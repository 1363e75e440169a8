"""ops/kubernetes, checked without a cluster."""

import re
import shlex
from pathlib import Path
from typing import Any

import kubernetes_validate
import pytest
import yaml

from headrace.messages import Wanted
from headrace.registry import text_tasks
from headrace_cli import services
from headrace_cli.arguments import variable
from headrace_cli.main import main
from headrace_cli.operate import command
from headrace_gateway.openapi import Overview
from rig.stack import clean_environment

FOLDER = Path(__file__).parents[2] / "ops" / "kubernetes"
FILES = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
OBJECTS = {
    (it["kind"], it["metadata"]["name"]): it for name in FILES for it in yaml.safe_load_all((FOLDER / name).read_text())
}
PODS = {name: it["spec"]["template"]["spec"] for (kind, name), it in OBJECTS.items() if kind == "Deployment"}
GIVEN = {"metadata.name": "worker-abc", "status.podIP": "127.0.0.1", "api-keys": f"team:{'a' * 32}"}


def environment(container: dict[str, Any]) -> dict[str, str]:
    """As the kubelet builds it."""
    env = {}
    for source in container["envFrom"]:
        env |= OBJECTS["ConfigMap", source["configMapRef"]["name"]]["data"]
    for entry in container["env"]:
        if "value" in entry:
            env[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], entry["value"])
        else:
            [source] = entry["valueFrom"].values()
            env[entry["name"]] = GIVEN.get(source.get("key") or source["fieldPath"], "b" * 32)
    return env


@pytest.fixture
def settings(monkeypatch: pytest.MonkeyPatch) -> dict[str, Any]:
    """What the real flag parser makes of each Deployment."""
    started: list[Any] = []
    monkeypatch.setattr(services, "start", lambda _, settings: started.append(settings))
    for pod in PODS.values():
        [container] = pod["containers"]
        monkeypatch.setattr("os.environ", clean_environment(**environment(container)))
        main(container["args"])
    return dict(zip(PODS, started, strict=True))


def test_every_file_is_listed_and_fits_the_published_schemas() -> None:
    assert {*FILES, "kustomization.yaml"} == {path.name for path in FOLDER.glob("*.yaml")}
    for it in OBJECTS.values():
        if not it["apiVersion"].startswith("keda.sh/"):
            kubernetes_validate.validate(it, "1.34", strict=True)


def test_every_variable_is_a_setting_and_every_task_has_a_worker(settings: dict[str, Any]) -> None:
    known = {variable(name) for it in settings.values() for name in type(it).model_fields}
    used = {name for pod in PODS.values() for name in environment(pod["containers"][0])}
    assert {name for name in used if name.startswith("HEADRACE_")} <= known
    assert sorted(settings["worker"].task_names + settings["graph-worker"].task_names) == sorted(text_tasks())


def test_whatever_reads_or_writes_media_shares_one_file_store(settings: dict[str, Any]) -> None:
    claims = set()
    for name in ("gateway", "aggregator", "worker"):
        mounts = {it["mountPath"]: it["name"] for it in PODS[name]["containers"][0]["volumeMounts"]}
        [volume] = [it for it in PODS[name]["volumes"] if it["name"] == mounts[settings[name].files_url]]
        claims.add(volume["persistentVolumeClaim"]["claimName"])
    [claim] = claims
    assert OBJECTS["PersistentVolumeClaim", claim]["spec"]["accessModes"] == ["ReadWriteMany"]


def test_probes_go_where_the_services_listen(settings: dict[str, Any]) -> None:
    for name, it in settings.items():
        host, port = (it.host, it.port) if name == "gateway" else (it.health_host, it.health_port)
        start, alive, ready = (
            PODS[name]["containers"][0][f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")
        )
        assert host == "0.0.0.0" and start == alive == {"path": "/health", "port": port}
        assert ready == {"path": "/health" if name == "gateway" else "/ready", "port": port}


def test_a_worker_drains_itself_within_its_grace(settings: dict[str, Any], monkeypatch: pytest.MonkeyPatch) -> None:
    [container] = PODS["worker"]["containers"]
    env, script = environment(container), container["lifecycle"]["preStop"]["exec"]["command"][-1]
    monkeypatch.setattr("os.environ", clean_environment(**env))

    def through_redis(options: Any) -> None:
        assert options.worker == settings["worker"].name == "worker-abc"
        assert options.timeout < PODS["worker"]["terminationGracePeriodSeconds"]
        raise InterruptedError

    monkeypatch.setattr(command, "_through_redis", through_redis)
    monkeypatch.setattr(command, "_through_gateway", lambda options: pytest.fail("a worker's pod knows no gateway"))
    with pytest.raises(InterruptedError):
        main(shlex.split(re.sub(r"\$(\w+)", lambda match: env[match[1]], script))[1:])


def test_keda_reads_this_workers_figure_with_the_operators_key(settings: dict[str, Any]) -> None:
    scaled = OBJECTS["ScaledObject", "worker"]["spec"]
    [trigger], worker = scaled["triggers"], settings[scaled["scaleTargetRef"]["name"]]
    path = re.fullmatch(r'(\w+)\.#\(model=="(.+)"\)#\|#\(role=="(\w+)"\)\.(\w+)', trigger["metadata"]["valueLocation"])
    assert path and (path[2], path[3]) == (worker.model, worker.role)
    assert path[1] in Overview.__annotations__ and {"model", "role", path[4]} <= set(Wanted.__struct_fields__)
    assert trigger["metadata"]["url"].endswith(f":{settings['gateway'].port}/v1/status")

    [token] = OBJECTS["TriggerAuthentication", trigger["authenticationRef"]["name"]]["spec"]["secretTargetRef"]
    [key] = [it for it in PODS["gateway"]["containers"][0]["env"] if it["name"] == "OPERATOR_KEY"]
    assert {"parameter": "token", **key["valueFrom"]["secretKeyRef"]} == token
