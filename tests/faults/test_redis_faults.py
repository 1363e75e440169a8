"""Redis dies, fills up, fails over, or asks for credentials."""

import subprocess
from collections.abc import Callable

import httpx
import pytest

from headrace import ApiError, Client
from headrace_cli.failure import Exit
from rig.aof import times_answered
from rig.deployment import LEASE, Deployment, read
from rig.stack import PATIENCE, RedisServer, Stack, flags, free_port, http_status, needed, redis_program, wait_for
from rig.toy import PROMPT, TEXT, TOY

Deploy = Callable[..., Deployment]


def post(deployment: Deployment) -> httpx.Response:
    return httpx.post(f"{deployment.gateway.url}/v1/requests", json=TOY | {"prompt": PROMPT}, timeout=PATIENCE)


def test_a_killed_redis_loses_nothing_and_costs_no_lease(deploy: Deploy) -> None:
    deployment = deploy()
    worker = deployment.worker(hold=10, batch_max_size=1).ready()
    running = deployment.submit()
    stream = deployment.client.stream(running)
    before = read(stream, 10)
    queued = [deployment.submit() for _ in range(5)]
    deployment.redis.kill()

    refusal = post(deployment)
    assert (refusal.status_code, "retry-after" in refusal.headers) == (503, True)
    assert http_status(f"{deployment.gateway.url}/ready") == 503
    assert http_status(f"{deployment.gateway.url}/health") == http_status(f"{worker.url}/health") == 200
    worker.gate.hold(20)  # these tokens have nowhere to go yet
    with pytest.raises(ApiError, match="Redis"):  # the outage outlasts a lease
        Client(deployment.gateway.url, retry_seconds=LEASE + 0.5).get(running)

    worker.freeze()  # so that the others' heartbeats come first, and would find its lease over
    deployment.redis.start()
    deployment.await_leases(0.001)
    worker.thaw()
    worker.gate.open()
    assert before + read(stream) == TEXT
    assert [deployment.wait(request).text for request in queued] == [TEXT] * 5
    assert "continuing job" not in worker.output
    assert len(worker.gate.passed()) == 6 * 40
    assert times_answered(deployment.redis) == dict.fromkeys([running, *queued], 1)


def test_a_full_redis_refuses_new_work_and_finishes_the_rest(deploy: Deploy) -> None:
    deployment = deploy()
    victim = deployment.worker(hold=10, batch_max_size=2).ready()
    running, aborted, queued = (deployment.submit(request_id=name) for name in ("running", "aborted", "queued"))
    deployment.await_journal(aborted, 10)
    with deployment.redis.client() as redis:
        redis.config_set("maxmemory", 1)

        refusal = post(deployment)
        assert (refusal.status_code, "retry-after" in refusal.headers) == (429, True)
        assert deployment.submit(request_id="queued") == queued  # a repeat is not new work
        assert deployment.abort(aborted).text == TEXT[:10]
        victim.gate.hold(20)
        deployment.await_journal(running, 20)
        victim.terminate()
        deployment.worker()
        assert read(deployment.client.stream(running)) == deployment.wait(queued).text == TEXT
        assert deployment.client.status()["queues"] == []

        redis.config_set("maxmemory", 0)
    assert post(deployment).status_code == 202


def test_a_full_queue_refuses_until_it_drains_and_then_holds_nothing(deploy: Deploy) -> None:
    deployment = deploy(aggregators=0, queue_max_jobs=3)
    deployment.stack.aggregator()
    worker = deployment.worker(hold=1).ready()
    requests = [deployment.submit() for _ in range(3)]
    refusal = post(deployment)
    assert (refusal.status_code, "retry-after" in refusal.headers) == (429, True)

    worker.gate.open()
    requests.append(deployment.submit())  # the client waits for room
    assert [deployment.wait(request).text for request in requests] == [TEXT] * 4
    assert [key for kind in ("lane", "journal", "jobs", "held", "load") for key in deployment.keys(f"{kind}*")] == []


def test_a_sentinel_failover_loses_nothing(deploy: Deploy, stack: Stack) -> None:
    master = stack.redis(repl_diskless_sync_delay=0)
    port = master.url.rpartition(":")[2]
    replica = stack.redis(replicaof=f"127.0.0.1 {port}")
    with replica.client() as redis:
        wait_for(lambda: redis.info()["master_link_status"] == "up", "the replica to catch up")
    config, sentinel_port = stack.directory / "sentinel.conf", free_port()
    watch = [f"monitor main 127.0.0.1 {port} 1", "down-after-milliseconds main 3000", "failover-timeout main 5000"]
    config.write_text("".join(f"sentinel {line}\n" for line in watch))
    command = [redis_program(), str(config), "--sentinel", *flags({"bind": "127.0.0.1", "port": sentinel_port})]
    sentinel = stack.run("sentinel", command, f"redis://127.0.0.1:{sentinel_port}", RedisServer).ready()
    stack.common |= {"redis_url": f"redis+sentinel://127.0.0.1:{sentinel_port}/main", "redis_replicas": 1}
    deployment = deploy(replica)
    worker = deployment.worker(hold=10, batch_max_size=1).ready()
    with sentinel.client() as redis:
        wait_for(lambda: any(it["master-link-status"] == "ok" for it in redis.sentinel_slaves("main")), "discovery")

    running = deployment.submit()
    stream = deployment.client.stream(running)
    before = read(stream, 10)
    queued = [deployment.submit() for _ in range(5)]
    master.kill()
    worker.gate.open()
    wait_for(lambda: "+switch-master" in sentinel.output, "the failover")
    assert post(deployment).status_code == 503  # until a replica is back, an acceptance could not be kept
    master.command += flags({"replicaof": f"127.0.0.1 {replica.url.rpartition(':')[2]}"})
    with replica.client() as redis:
        redis.config_set("repl-diskless-sync-delay", 0)
    master.start()

    assert before + read(stream) == TEXT
    assert [deployment.wait(request).text for request in [*queued, deployment.submit()]] == [TEXT] * 6


def test_tls_and_a_password(deploy: Deploy, stack: Stack) -> None:
    needed("openssl")
    key, certificate, port, password = stack.directory / "key", stack.directory / "cert", free_port(), "p@ss/w0rd"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=redis".split()  # noqa: SIM905
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request, *names, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = {"tls_port": port, "tls_cert_file": certificate, "tls_key_file": key, "tls_auth_clients": "no"}
    redis = stack.redis(requirepass=password, **tls)
    url = f"rediss://:p%40ss%2Fw0rd@127.0.0.1:{port}"
    stack.common["redis_url"] = f"{url}?ssl_ca_certs={certificate}"
    deployment = deploy(redis)
    deployment.worker()
    wrong = stack.aggregator(redis_url=stack.common["redis_url"].replace("w0rd", "mistaken"))
    untrusting = stack.aggregator(redis_url=url)

    assert read(deployment.client.stream(deployment.submit())) == TEXT
    assert wrong.wait() == Exit.CANNOT_START
    assert "credentials" in wrong.output
    wait_for(lambda: "certificate verify failed" in untrusting.output, "a warning about the certificate")
    for process in stack.processes[1:]:
        assert not any(secret in process.output for secret in ("w0rd", "mistaken", PROMPT))


@pytest.mark.usefixtures("needs_redis")
def test_a_service_waits_for_redis_and_warns_of_settings_that_lose_work(stack: Stack) -> None:
    careless = stack.redis(appendonly="no", appendfsync="everysec", maxmemory_policy="allkeys-lru")
    careless.kill()
    warned, content = stack.aggregator(), stack.aggregator(redis_url=stack.redis().url)
    wait_for(lambda: "waiting for Redis" in warned.output, "a warning")
    careless.start()

    for remedy in ("set appendonly yes", "set appendfsync always", "set maxmemory-policy noeviction"):
        assert remedy in warned.ready().output
    assert "WARNING" not in content.ready().output
