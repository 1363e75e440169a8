"""`headrace doctor` against real Redis servers, real services and this machine."""

import json
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pytest
import redis

from headrace import Client
from headrace.disk import Disk
from headrace_cli import host
from rig.retrieval import EMBEDDER, RERANKER
from rig.stack import MODEL, RedisServer, Served, Stack, free_port, redis_program, wait_for
from rig.toy import TOY

OPERATOR, TENANT = "operator-key-0123456789", "tenant-key-0123456789"


@pytest.fixture
def doctor(headrace: Callable, tmp_path: Path) -> Callable[..., list[str]]:
    """Each finding as a line. It looks for no `headrace serve` but the test's own."""

    def examine(*arguments: object, **variables: str) -> list[str]:
        own = {"HEADRACE_PORT": str(free_port()), "HEADRACE_DATA_DIR": str(tmp_path / "data")}
        outcome = headrace("doctor", "--json", *map(str, arguments), **own | variables)
        assert "s3cret" not in outcome.out + outcome.err
        findings = json.loads(outcome.out)["findings"]
        assert outcome.code == any(it["level"] == "problem" for it in findings)
        assert all(bool(it["remedy"]) == (it["level"] != "ok") for it in findings)
        return [f"{it['level']} {it['topic']}: {it['text']} -> {it['remedy']}" for it in findings]

    return examine


def has(lines: list[str], start: str, *words: str) -> bool:
    return any(line.startswith(start) and all(word in line for word in words) for line in lines)


def ills(lines: list[str]) -> list[str]:
    """Apart from the services that these tests do not start."""
    return [line for line in lines if not line.startswith(("ok", "problem services"))]


def test_each_weak_setting_of_redis(needs_redis: None, stack: Stack, doctor: Callable) -> None:
    server = stack.redis(requirepass="s3cret")
    assert ills(found := doctor("--redis-url", server.url)) == []
    assert has(found, "ok persistence", "appendfsync always") and has(found, "ok eviction")
    found = doctor("--redis-url", server.url, "--redis-replicas", 1, "--namespace", "n")
    assert has(found, "problem replicas", "0 replicas online")
    assert has(found, "problem services", "aggregator --namespace n --redis-replicas 1  # ", "HEADRACE_REDIS_URL")
    assert has(doctor("--redis-url", server.url.replace("s3cret", "s3cret2")), "problem redis", "refused")

    with server.client() as client:
        client.config_set("appendonly", "no", "appendfsync", "everysec", "maxmemory-policy", "allkeys-lru")
        client.execute_command("ACL SETUSER app on >s3cret ~* &* +@all -config")
        client.execute_command("ACL SETUSER blind on >s3cret ~* &* +@all -@dangerous")
        found = doctor(HEADRACE_REDIS_URL=server.url)
        assert [(line.partition(":")[0], line.partition("-> ")[2]) for line in ills(found)] == [
            ("problem persistence", "set appendonly yes"),
            ("warning persistence", "set appendfsync always"),
            ("problem eviction", "set maxmemory-policy noeviction"),
        ]
        found = doctor("--redis-url", server.url.replace("//", "//app"))
        assert has(found, "problem eviction") and has(found, "problem persistence", "appendonly")  # INFO tells these
        assert has(found, "warning persistence", "make sure that it has appendfsync always")
        found = doctor("--redis-url", server.url.replace("//", "//blind"))
        assert has(found, "warning redis", "INFO") and not has(found, "ok eviction") and has(found, "ok dead letters")

        client.set("ballast", "x" * (20 << 20))
        used = client.info()["used_memory"]
        client.config_set("maxmemory-policy", "noeviction", "maxmemory", used * 11 // 10)
        assert has(doctor("--redis-url", server.url), "warning redis", "429")
        client.config_set("maxmemory", used // 2)
        assert has(doctor("--redis-url", server.url), "problem redis", "raise maxmemory")
    server.kill()
    assert has(doctor("--redis-url", server.url), "problem redis", "out of reach")


def test_replicas(needs_redis: None, stack: Stack, doctor: Callable) -> None:
    master, replica = stack.redis(repl_diskless_sync_delay=0), stack.redis()
    with replica.client() as client:
        client.replicaof("127.0.0.1", master.url.rpartition(":")[2])
    wait_for(lambda: has(doctor("--redis-url", master.url, "--redis-replicas", 1), "ok replicas"), "the replica")
    assert has(doctor("--redis-url", master.url), "warning replicas", "failover")
    assert has(doctor("--redis-url", replica.url), "problem redis", "is a replica", master.url.removeprefix("redis://"))


def test_a_redis_whose_disk_is_full(needs_redis: None, stack: Stack, doctor: Callable, tmp_path: Path) -> None:
    limited = ["/bin/sh", "-c", "trap '' XFSZ; ulimit -f 64; exec \"$@\"", "sh", redis_program()]
    flags = f"--bind 127.0.0.1 --port {(port := free_port())} --appendonly yes --dir".split()
    server = stack.run("redis", [*limited, *flags, str(tmp_path)], f"redis://127.0.0.1:{port}", RedisServer).ready()
    with server.client() as client:
        with suppress(redis.ResponseError):
            client.set("large", "x" * (1 << 20))
        wait_for(lambda: client.info()["aof_last_write_status"] == "err", "the write to fail")
    assert has(doctor("--redis-url", server.url), "problem persistence", "append-only file failed", "refuses writes")


def test_services_started_apart(needs_redis: None, deploy: Callable, doctor: Callable, headrace: Callable) -> None:
    deployment = deploy(aggregators=0, operator_keys=OPERATOR, api_keys=f"acme:{TENANT}")
    stack, url, redis_url = deployment.stack, deployment.gateway.ready().url, deployment.stack.common["redis_url"]
    assert has(doctor("--url", url), "problem gateway", "needs a key")
    assert has(doctor("--url", url, "--api-key", TENANT), "problem gateway", "not an operator's")

    def ask() -> list[str]:
        return doctor(HEADRACE_URL=url, HEADRACE_API_KEY=OPERATOR)

    worker = deployment.worker(name="toy\x1b[2J", tasks="completion").ready()
    found = ask()
    assert has(found, "problem services", "headrace aggregator") and has(found, "ok workers", "completion on scripted")
    assert has(found, "warning workers", "headrace worker --model scripted --tasks mmlu,infobench,chat")
    assert has(found, "warning workers", f"headrace worker --tasks graph --redis-url {redis_url}")
    shown = headrace("doctor", "--url", url, "--api-key", OPERATOR).out
    assert "toy\\x1b[2J" in shown and "\x1b" not in shown
    assert has(doctor("--redis-url", redis_url, "--namespace", "defualt"), "warning services", "services in default")

    with Client(url, api_key=TENANT) as client:
        worker.terminate()
        client.submit(["a", "b"], **TOY)
    stranded = ("problem workers", "2 jobs cannot run", "headrace worker --model scripted --tasks completion")
    assert has(ask(), *stranded)

    for process in stack.processes[1:]:
        process.kill()  # so that no heartbeat is left to take them off the list
    wait_for(lambda: has(doctor("--redis-url", redis_url), "problem services", "no gateway"), "the lease", every=0.2)
    assert has(doctor("--redis-url", redis_url), *stranded)
    assert has(ask(), "problem gateway", "--redis-url")


def test_a_running_serve_is_found_by_its_port_or_its_data(served: Served, doctor: Callable) -> None:
    port = ("--port", served.url.rpartition(":")[2])
    data = ("--data-dir", served.command[served.command.index("--data-dir") + 1])
    by_port, by_data = doctor(*port), doctor(*data)
    for found in (by_port, by_data) if has(by_data, "ok services") else (by_port,):  # a long path's socket is elsewhere
        assert not has(found, "problem")
        assert has(found, "ok workers", f"mmlu, infobench, chat, completion on {MODEL}")
        assert has(found, "ok memory", "weights of 257 MB", "full contexts of 8,192 tokens")
    assert has(by_data, "ok services") or has(by_data, "warning data", "is using")
    here = doctor("--model", MODEL, *port, *data)
    assert has(here, "ok port", "`headrace serve` is running") and not has(here, "warning data", "is using")
    [path] = [line for line in here if line.startswith("ok path")]
    assert has(by_port, "ok path", path.removeprefix("ok path: "))


def test_a_machine_with_nothing_running(doctor: Callable, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    found = doctor(HEADRACE_THREDS="2", HEADRACE_REDIS_PORT="tcp://10.0.0.1:6379", HEADRACE_REDIS_SERVICE_PORT="6379")
    assert not has(found, "", "HEADRACE_REDIS")
    assert (
        has(found, "", "can be written")
        and has(found, "ok port")
        and has(found, "warning settings", "HEADRACE_THREADS?")
    )
    assert not has(found, "problem") and not (tmp_path / "data").exists()

    (old := tmp_path / "redis-server").write_text("#!/bin/sh\necho 'Redis server v=6.2.14 sha=0'\n")
    old.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        found = doctor("--machine", "--port", taken.getsockname()[1], "--data-dir", old / "x", PATH=str(tmp_path))
    assert has(found, "warning redis", "6.2.14", "fakeredis")
    assert has(found, "problem port", "in use") and has(found, "problem data", "Not a directory")
    assert has(doctor("--model", tmp_path), "problem model", "no config.json")

    monkeypatch.setattr(Disk, "of", lambda *_: Disk(free=1 << 20, reserve=256 << 20))
    monkeypatch.setattr(host, "_is_installed", lambda package: package != "torch")
    found = doctor()
    assert has(found, "problem data", "1.0 MB free") and has(found, "warning install", "lacks torch")


def test_models_that_embed_or_rerank(doctor: Callable, tmp_path: Path) -> None:
    found = doctor("--embedding-model", EMBEDDER, "--rerank-model", EMBEDDER, "--device", "cpu", "--max-model-len", 9)
    assert has(found, "ok path", EMBEDDER, "embedding", "256 tokens", "own kernels")
    assert has(found, "problem model", "--rerank-model", "must be a cross-encoder")

    (config := tmp_path / "models.toml").write_text(
        f'embedding-model = "{RERANKER}"\n[[models]]\nmodel = "{EMBEDDER}"\nmax-model-len = 9\ndevice = "mps"'
    )
    found = doctor("--config", config)
    assert has(found, "warning path", "9 tokens", "torch") and has(found, "problem model", "give it as --rerank-model")
