"""The Redis that `headrace serve` runs when it is given none."""

import fcntl
import importlib.util
import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

from headrace.disk import Disk
from headrace.service import CannotStart
from headrace_cli.host import redis_programs
from headrace_cli.serve.recovery import Recovery
from headrace_cli.serve.supervisor import Child

log = logging.getLogger(__name__)

SOCKET = "redis.sock"
_MAX_SOCKET_PATH = 100  # the limit is 104 bytes on macOS and 108 on Linux
_USUAL_REWRITE = 64 << 20
_CONFIG = {
    "port": "0",
    "unixsocketperm": "700",
    "appendonly": "yes",
    "appendfsync": "always",
    "aof-load-truncated": "no",  # Redis would take some damage in the middle for a torn tail, and cut there
    "save": "",
    "maxmemory-policy": "noeviction",
    "loglevel": "warning",
    "hz": "2",  # at the default rate, its housekeeping is much of an idle stack's processor time
}


@contextmanager
def private_redis(recovery: Recovery, maxmemory: int) -> Iterator[tuple[Child, str]]:
    """Lock the data folder, and give the Redis child to run and its URL: a socket that only this user can open."""
    data_dir = recovery.data_dir
    with _lock(data_dir) as lock, ExitStack() as resources:
        if len(bytes(path := data_dir / SOCKET)) > _MAX_SOCKET_PATH:  # TMPDIR may be too long as well
            path = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="headrace-", dir="/tmp")), SOCKET)
        if program := find_server():
            config = _CONFIG | {"unixsocket": str(path), "maxmemory": str(maxmemory)}
            config["auto-aof-rewrite-min-size"] = str(_rewrite_size(recovery.disk()))
            command = [program, *(word for name, value in config.items() for word in (f"--{name}", value))]
        elif importlib.util.find_spec("fakeredis"):
            log.warning("no Redis 7 on PATH, so the queue will not survive a restart; install redis-server or valkey")
            command = [sys.executable, "-m", "headrace_cli.serve.fake_redis", str(path)]
        else:
            raise CannotStart("no Redis 7 on PATH; install redis-server or valkey, or give --redis-url")
        # Redis holds the lock too, so that no second one opens its files while it is dying.
        held, log_file = [lock.fileno()], data_dir / "redis.log"
        child = Child("redis", command, cwd=data_dir, pass_fds=held, log_file=log_file, prepare=recovery.prepare)
        yield child, f"unix://{quote(str(path))}"


def _rewrite_size(disk: Disk) -> int:
    """Choose when the append-only file is first rewritten: well within the reserve, since even heartbeats grow it."""
    return min(disk.reserve // 4, _USUAL_REWRITE) or _USUAL_REWRITE


def find_server() -> str | None:
    return next((program.path for program in redis_programs() if program.serves), None)


def is_locked(data_dir: Path) -> bool:
    """Whether a `headrace serve` is using this data folder."""
    try:
        with (data_dir / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _lock(data_dir: Path) -> IO[str]:
    """Lock the data folder until the returned file is closed."""
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (data_dir / "lock").open("a")
    except OSError as error:
        raise CannotStart(f"cannot write to --data-dir {data_dir}: {error.strerror}; give another") from error
    for _ in range(40):  # the Redis of a `serve` that was just killed may still hold it
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        time.sleep(0.05)
    lock.close()
    raise CannotStart(f"another `headrace serve` is using {data_dir}; stop it, or give another --data-dir")
