"""The disk of `headrace serve` is short of room, or full."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import suppress

import httpx
import psutil
import pytest

from headrace import Client
from rig.batching import Api, graph_row, ids_of, solves
from rig.disk import MB, SmallDisk
from rig.stack import HEADRACE, PATIENCE, Served, Stack, wait_for

GRAPH = graph_row(0)["body"]["prompt"]
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
HEAD = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
SIZE, RESERVE = 32 * MB, 8 * MB


@pytest.fixture
def disk(needs_redis: None, stack: Stack) -> SmallDisk:
    return SmallDisk(stack, SIZE)


def start(stack: Stack, disk: SmallDisk) -> Served:
    return stack.serve(disk.env, tasks="graph", data_dir=disk.path / "data", lease_seconds=2)


def child(serve: Served, word: str) -> psutil.Process:
    family = psutil.Process(serve.pid).children()
    return next(it for it in family if it.cmdline()[-1:] == [word] or it.name().endswith(word))


def disk_finding(stack: Stack, disk: SmallDisk, *flags: str) -> dict[str, str]:
    doctor = stack.run("doctor", [*HEADRACE, "doctor", "--json", *flags], env=disk.env)
    doctor.wait()
    [finding] = [it for it in json.loads(doctor.output)["findings"] if it["topic"] == "data"]
    return finding


def test_uploads_leave_redis_its_reserve_and_nothing_of_themselves(stack: Stack, disk: SmallDisk) -> None:
    def unannounced() -> Iterator[bytes]:
        yield HEAD
        yield from [bytes(MB)] * 30

    serve = start(stack, disk).ready()
    disk.leave(20 * MB)
    with Client(serve.url) as client, Api(serve.url) as api:
        for sent in ({"files": {"file": bytes(30_000_000)}}, {"content": unannounced(), "headers": FORM}):
            request = client.submit(GRAPH)
            reply = httpx.post(f"{serve.url}/v1/files", **sent, timeout=PATIENCE)
            error = reply.json()["error"]
            assert (reply.status_code, error["code"]) == (503, "file_store_failed")
            assert "disk is too full" in error["message"] and "8.0 MB that are left to Redis" in error["message"]
            assert disk.free > 19 * MB and client.wait(request, PATIENCE).status == "completed"

        with socket.create_connection(("127.0.0.1", httpx.URL(serve.url).port)) as upload:
            headers = f"Host: 127.0.0.1\r\nContent-Type: {FORM['Content-Type']}\r\nContent-Length: {9 * MB}"
            upload.sendall(f"POST /v1/files HTTP/1.1\r\n{headers}\r\n\r\n".encode() + HEAD + bytes(6 * MB))
            gateway = child(serve, "gateway")

            def written() -> bool:
                with suppress(OSError):
                    return any(it.stat().st_size >= 4 * MB for it in os.scandir(f"/proc/{gateway.pid}/fd"))
                return False

            wait_for(written, "a part of the upload to be on the disk")
            gateway.kill()
        assert client.wait(client.submit(GRAPH), PATIENCE).status == "completed"
        assert disk.free > 19 * MB and not list(disk.path.glob("data/files/*/*"))
        assert api.files.retrieve(api.upload(bytes(10 * MB))).bytes == 10 * MB
    assert "redis exited" not in serve.output


def test_within_the_reserve_a_batch_waits_and_requests_are_answered(stack: Stack, disk: SmallDisk) -> None:
    serve, rows = start(stack, disk).ready(), [graph_row(number) for number in range(20)]
    with Client(serve.url) as client, Api(serve.url) as api:
        file = api.upload(rows)
        disk.leave(RESERVE - 2 * MB)
        id = api.start(file)
        [error] = api.when(id, lambda it: it.errors, "the wait").errors.data
        assert (error.code, "disk is too full" in error.message) == ("file_store_failed", True)
        assert client.wait(client.submit(GRAPH), PATIENCE).status == "completed"
        wait_for(lambda: "uploads are refused and batches wait" in serve.output, "a warning")
        finding = disk_finding(stack, disk, "--url", serve.url)
        assert (finding["level"], f"the disk of {disk.path}" in finding["text"]) == ("problem", True)

        disk.leave(20 * MB)
        output, errors = api.results(id)
        assert (ids_of(output), errors, all(map(solves, output))) == (ids_of(rows), [], True)
        wait_for(lambda: "there is room again" in serve.output, "the all-clear")


def test_a_full_disk_is_named_and_service_returns_with_room(stack: Stack, disk: SmallDisk) -> None:
    disk.leave(0)
    serve, full = start(stack, disk), f"the disk of {disk.path}/data is full (0.0 MB free)"
    wait_for(lambda: full in serve.output, "the disk to be named at the start")
    assert "is full" in disk_finding(stack, disk, "--machine", "--data-dir", f"{disk.path}/data")["text"]
    disk.leave(20 * MB)

    with Client(serve.ready().url, retry_seconds=PATIENCE) as client:
        before = client.wait(client.submit(GRAPH), PATIENCE)
        disk.leave(0)
        if not disk.real:
            child(serve, "-server").kill()  # a real one ends Redis at its next heartbeat
        wait_for(lambda: serve.output.count(full) == 2, "the disk to be named")
        assert httpx.post(f"{serve.url}/v1/requests", json={"prompt": GRAPH}, timeout=PATIENCE).status_code == 503
        finding = disk_finding(stack, disk, "--url", serve.url)
        assert (finding["level"], "is full" in finding["text"]) == ("problem", True)
        child(serve, "gateway").kill()  # one that starts on a full disk must not end `serve`
        wait_for(lambda: "gateway died" in serve.output, "the gateway's restart")

        disk.leave(20 * MB)
        assert client.wait(client.submit(GRAPH), PATIENCE).text == before.text
        assert client.get(before.id) == before
    assert serve.output.count('"redis ') == 1  # it was not started again and again


def test_a_rewrite_that_filled_the_disk_is_removed(stack: Stack, disk: SmallDisk) -> None:
    (disk.path / "data").mkdir()
    disk.leave(0)
    (disk.path / "ballast").rename(disk.path / "data/temp-rewriteaof-123.aof")
    start(stack, disk).ready()
    assert disk.free > SIZE - RESERVE
