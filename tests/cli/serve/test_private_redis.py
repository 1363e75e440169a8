"""The private Redis opens a data directory that is torn or larger than its memory, and refuses one that is damaged."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path

import psutil
import pytest
import redis

from headrace import ApiError, Client
from headrace.service import CannotStart
from headrace_cli.failure import Exit
from headrace_cli.serve import aof
from headrace_cli.serve.recovery import Recovery
from headrace_worker.engine.loading.host import total_memory
from rig.batching import graph_row
from rig.stack import PATIENCE, Served, Stack, wait_for

GRAPH = graph_row(0)["body"]["prompt"]
MULTI, EXEC = b"*1\r\n$5\r\nMULTI\r\n", b"*1\r\n$4\r\nEXEC\r\n"
SET = b"*3\r\n$3\r\nSET\r\n$4\r\ntorn\r\n$10\r\n0123456789\r\n"
TAILS = {
    "zeros": bytes(4096),
    "garbage": random.Random(0).randbytes(5000) + b"\r\n",
    "garbage like an annotation": b"#TS:1",
    "half a command": SET[:13],
    "half a command, then zeros": SET[:-6] + bytes(100),
    "a value that ends in zeros": SET[:-6] + bytes(6),
    "an unfinished transaction": MULTI + SET + SET,
    "an unfinished transaction, then zeros": MULTI + SET + bytes(512),
}
MIDDLES: dict[str, Callable[[bytes], bytes]] = {
    "zeros": lambda data: data[:200] + bytes(100) + data[300:],
    "a length that reaches past the end": lambda data: data.replace(b"$4\r\nkey3", b"$999999\r\nkey3"),
    "a lost EXEC": lambda data: data.replace(EXEC, b"", 1),
    "in the last transaction": lambda data: data.replace(b"$4\r\nkey9", bytes(8)),
    "a torn write that others follow": lambda data: data + SET[:20] + SET,
}


@pytest.fixture(scope="module")
def _written(needs_redis: None, tmp_path_factory: pytest.TempPathFactory) -> Path:
    with Stack(tmp_path_factory.mktemp("written")) as stack, stack.redis().client() as client:
        client.set("early", 1)
        client.bgrewriteaof()
        wait_for(lambda: not client.info()["aof_rewrite_in_progress"], "the rewrite")
        for number in range(10):
            client.pipeline().set(f"key{number}", "x" * 30).incr("count").execute()
        return Path(client.config_get("dir")["dir"])


@pytest.fixture
def increment(_written: Path, tmp_path: Path) -> Path:
    """The last file of a real append-only log, in a copy at `tmp_path`."""
    shutil.copytree(_written / aof.FOLDER, tmp_path / aof.FOLDER)
    return last_increment(tmp_path)


def last_increment(data_dir: Path) -> Path:
    return max(data_dir.glob(f"{aof.FOLDER}/*.incr.aof"))


def add_increment(data_dir: Path, content: bytes) -> None:
    (data_dir / aof.FOLDER / "appendonly.aof.3.incr.aof").write_bytes(content)
    with (data_dir / aof.FOLDER / "appendonly.aof.manifest").open("a") as manifest:
        manifest.write("file appendonly.aof.3.incr.aof seq 3 type i\n")


def private_client(serve: Served) -> redis.Redis:
    server = next(it for it in psutil.Process(serve.pid).children() if it.name().endswith("-server"))
    path = next(it.laddr for it in server.net_connections("unix") if it.laddr)
    return redis.Redis(unix_socket_path=path, decode_responses=True)


@pytest.mark.parametrize("tail", TAILS)
async def test_a_torn_tail_is_copied_and_cut_off(increment: Path, tmp_path: Path, stack: Stack, tail: str) -> None:
    sound = increment.read_bytes()
    increment.write_bytes(sound + TAILS[tail])
    await Recovery(tmp_path, None).prepare(None)
    if increment.read_bytes() != sound:  # then Redis must notice it
        with pytest.raises(RuntimeError, match="exited with 1"):
            stack.redis(dir=tmp_path, aof_load_truncated="no")
        await Recovery(tmp_path, None).prepare(1)

    assert increment.read_bytes() == sound
    assert [copy.read_bytes() for copy in tmp_path.glob("damaged/*")] == [sound + TAILS[tail]]
    with stack.redis(dir=tmp_path, aof_load_truncated="no").client() as client:
        assert client.mget("early", "count", "torn") == ["1", "10", None]


def test_a_file_that_is_cut_anywhere_keeps_each_whole_transaction(increment: Path, tmp_path: Path) -> None:
    whole = increment.read_bytes()
    first = whole.index(EXEC) + len(EXEC)
    for length in range(first, len(whole)):
        increment.write_bytes(whole[:length] + bytes(length % 3))
        damage = aof.find_damage(tmp_path)
        kept = whole.rindex(EXEC, 0, length) + len(EXEC)
        assert (damage.sound, damage.is_tail) == (kept, True) if damage else increment.stat().st_size == kept


async def test_with_no_room_for_the_whole_file_its_tail_is_kept(increment: Path, tmp_path: Path) -> None:
    increment.write_bytes((sound := increment.read_bytes()) + bytes(9))
    add_increment(tmp_path, b"")  # as when a rewrite had just begun
    await Recovery(tmp_path, reserve_mb=1 << 40).prepare(None)
    assert [path.read_bytes() for path in (increment, *tmp_path.glob("damaged/*.tail"))] == [sound, bytes(9)]


@pytest.mark.parametrize("damage", [*MIDDLES, "at the end of a file that another follows"])
async def test_damage_in_the_middle_is_not_cut(increment: Path, tmp_path: Path, damage: str) -> None:
    increment.write_bytes(damaged := MIDDLES.get(damage, lambda data: data[:-3])(increment.read_bytes()))
    if damage not in MIDDLES:
        add_increment(tmp_path, SET)
    with pytest.raises(CannotStart, match=r"incr\.aof is damaged after byte \d+ .* nothing was changed"):
        await Recovery(tmp_path, None).prepare(1)
    assert increment.read_bytes() == damaged


def test_serve_repairs_a_tail_and_says_so_but_stops_at_other_damage(needs_redis: None, stack: Stack) -> None:
    serve = stack.serve(tasks="graph", data_dir=(data := stack.directory / "data")).ready()
    with Client(serve.url) as client:
        before = client.wait(client.submit(GRAPH), PATIENCE)
        for tail in (TAILS["zeros"], TAILS["an unfinished transaction"]):
            serve.terminate()
            with last_increment(data).open("ab") as file:
                file.write(tail)
            assert f"cut off a torn tail of {len(tail)} bytes" in serve.restart().ready().output
            assert any(str(copy) in serve.output for copy in data.glob("damaged/*"))
            assert client.get(before.id) == before

    serve.terminate()
    increment = last_increment(data)
    increment.write_bytes(damaged := increment.read_bytes().replace(b"$4\r\nHSET", b"$4\r\nHSET\r\n$99999999", 1))
    assert serve.restart().wait() == Exit.CANNOT_START
    assert "a repair would drop accepted work" in serve.output.splitlines()[-1]
    assert increment.read_bytes() == damaged


def test_its_memory_is_bounded_and_a_larger_directory_still_opens(needs_redis: None, stack: Stack) -> None:
    serve = stack.serve(tasks="graph", data_dir=(data := stack.directory / "data")).ready()
    with Client(serve.url, retry_seconds=0) as client:
        with private_client(serve) as private:
            expected = {"maxmemory": str(total_memory() // 4), "maxmemory-policy": "noeviction"}
            assert private.config_get(*expected) == expected
            private.set("ballast", "x" * (20 << 20))
        before = client.wait(client.submit(GRAPH), PATIENCE)
        serve.terminate()
        serve = stack.serve(tasks="graph", data_dir=data, port=serve.url.rpartition(":")[2], redis_memory_mb=10).ready()

        assert client.get(before.id) == before
        with pytest.raises(ApiError, match="maxmemory"):
            client.submit(GRAPH)
        with private_client(serve) as private:
            assert private.delete("ballast")
        assert client.wait(client.submit(GRAPH), PATIENCE).text == before.text
