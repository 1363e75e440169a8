"""Real processes for tests and benchmarks: start them, kill them, freeze them, and wait for what they do."""

import asyncio
import atexit
import inspect
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlsplit

import redis

from headrace_cli.serve.supervisor import WatchedProcess

T = TypeVar("T")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADRACE = (sys.executable, "-m", "headrace_cli")
PATIENCE = 60.0  # bounds a wait that a bug would make endless; nothing should come near it
LOADING_PATIENCE = 540.0  # a first start downloads the model and compiles kernels

# Each of pytest's processes has ports of its own, since one that is free now may be another's between two lives.
_SHARE = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = range(15_000 + _SHARE, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
_SETTINGS = ("HEADRACE_", "CHAT_", "OTEL_")
_CHOSEN_REDIS = os.environ.get("REDIS_SERVER")  # a program's name or path, such as valkey-server
REDIS_PROGRAMS = (_CHOSEN_REDIS,) if _CHOSEN_REDIS else ("redis-server", "valkey-server")
_ports = iter(random.SystemRandom().sample(_PORTS, len(_PORTS)))


def free_port() -> int:
    """Below the ephemeral range, so that no outgoing connection takes it while its server restarts."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


def wait_for(condition: Callable[[], T | None], what: str, seconds: float = PATIENCE, every: float = 0.02) -> T:
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}")
        time.sleep(every)
    return value


async def until(condition: Callable[[], Awaitable[T | None] | T | None], what: str, seconds: float = PATIENCE) -> T:
    """`wait_for` inside an event loop. The condition may be async."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if found := await value if inspect.isawaitable(value) else value:
            return found
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}")
        await asyncio.sleep(0.02)


def http_status(url: str) -> int | None:
    """None where nothing answers. Tests poll with it, so it spares itself the making of an httpx client."""
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=5)) as connection, suppress(OSError, HTTPException):
        connection.request("GET", parts.path or "/")
        return connection.getresponse().status
    return None


def clean_environment(**added: str) -> dict[str, str]:
    """The caller's own settings must not reach the services under test."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    if _CHOSEN_REDIS:
        own["PATH"] = _chosen_redis_folder().name + os.pathsep + own.get("PATH", os.defpath)
    return own | added


@cache
def _chosen_redis_folder() -> tempfile.TemporaryDirectory[str]:
    """A folder in which `headrace serve` finds the chosen server before any other."""
    folder = tempfile.TemporaryDirectory(prefix="headrace-redis-")
    atexit.register(folder.cleanup)
    Path(folder.name, "redis-server").symlink_to(Path(redis_program()).absolute())
    return folder


def flags(settings: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        words += [f"--{name}" if value else f"--no-{name}"] if isinstance(value, bool) else [f"--{name}", str(value)]
    return words


class Process:
    """Started at once. Its output, over all its lives, goes to `log`."""

    def __init__(self, command: Sequence[str], log: Path, url: str = "", env: Mapping[str, str] | None = None) -> None:
        self.command, self.log, self.url = list(command), log, url
        self.env = clean_environment(**(env or {}))
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._born_at = log.tell()
            self._child = WatchedProcess(self.command, env=self.env, stdout=log, stderr=subprocess.STDOUT)

    @property
    def pid(self) -> int:
        return self._child.process.pid

    @property
    def alive(self) -> bool:
        return self._child.process.poll() is None

    @property
    def output(self) -> str:
        """Since its latest start."""
        return self.log.read_bytes()[self._born_at :].decode(errors="replace")

    def send(self, number: signal.Signals) -> None:
        self._child.process.send_signal(number)

    def freeze(self) -> None:
        self.send(signal.SIGSTOP)

    def thaw(self) -> None:
        self.send(signal.SIGCONT)

    def kill(self) -> None:
        self._child.close()

    def terminate(self) -> int:
        self._child.ask_to_stop()
        return self.wait()

    def wait(self, seconds: float = PATIENCE) -> int:
        self._child.process.wait(seconds)
        return self._child.close()

    def restart(self) -> Self:
        self.kill()
        self.start()
        return self

    def ready(self) -> Self:
        """Wait until it can serve. If it dies first, the error holds its output."""

        def check() -> bool:
            if not self.alive:
                raise RuntimeError(f"{self.log.stem} exited with {self.wait()}:\n{self.output}")
            return self.is_ready()

        wait_for(check, f"{self.log.stem} to be ready; see {self.log}", LOADING_PATIENCE, every=0.05)
        return self

    def is_ready(self) -> bool:
        return http_status(f"{self.url}/ready") == 200


class Gateway(Process):
    def is_ready(self) -> bool:
        """Listening. Its own /ready also needs the other services."""
        return http_status(f"{self.url}/health") == 200


class Served(Process):
    def is_ready(self) -> bool:
        return "Headrace is ready" in self.output


class RedisServer(Process):
    def client(self) -> redis.Redis:
        return redis.Redis.from_url(self.url, decode_responses=True, socket_timeout=5)

    def is_ready(self) -> bool:
        with suppress(redis.ConnectionError, redis.TimeoutError), self.client() as client:
            return bool(client.ping())
        return False


class Stack:
    """Starts processes, and ends them all on leaving. Keywords become flags; those given here go to every service.

    Services use the first Redis started, unless `redis_url` says otherwise. Call `.ready()` to wait for one.
    """

    def __init__(self, directory: Path, **common: Any) -> None:
        self.directory, self.common = directory, common
        self.processes: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self.processes):
            process.kill()

    def redis(self, **config: Any) -> RedisServer:
        """Durable, as the docs ask, and ready on return."""
        port, folder = free_port(), self._path("redis")
        folder.mkdir()
        durable = {"appendonly": "yes", "appendfsync": "always", "save": ""}
        command = [redis_program(), *flags({"bind": "127.0.0.1", "port": port, "dir": folder} | durable | config)]
        password = f":{quote(config['requirepass'], safe='')}@" if "requirepass" in config else ""
        server = self.run("redis", command, f"redis://{password}127.0.0.1:{port}", RedisServer).ready()
        self.common.setdefault("redis_url", server.url)
        return server

    def fake_redis(self) -> RedisServer:
        port = free_port()
        command = [sys.executable, "-m", "headrace_cli.serve.fake_redis", str(port)]
        server = self.run("fakeredis", command, f"redis://127.0.0.1:{port}", RedisServer).ready()
        self.common.setdefault("redis_url", server.url)
        return server

    def gateway(self, env: Mapping[str, str] | None = None, **settings: Any) -> Gateway:
        return self._service("gateway", "port", Gateway, {"model": MODEL} | settings, env)

    def worker(
        self, env: Mapping[str, str] | None = None, launcher: Sequence[str] = HEADRACE, **settings: Any
    ) -> Process:
        return self._service("worker", "health_port", Process, {"model": MODEL} | settings, env, launcher)

    def aggregator(self, env: Mapping[str, str] | None = None, **settings: Any) -> Process:
        return self._service("aggregator", "health_port", Process, settings, env)

    def serve(self, env: Mapping[str, str] | None = None, **settings: Any) -> Served:
        return self._service("serve", "port", Served, {"model": MODEL, "data_dir": self._path("data")} | settings, env)

    def run(
        self,
        name: str,
        command: Sequence[str],
        url: str = "",
        kind: Any = Process,
        env: Mapping[str, str] | None = None,
    ) -> Any:
        self.processes.append(kind(command, self._path(name).with_suffix(".log"), url, env))
        return self.processes[-1]

    def _service(
        self,
        name: str,
        port_setting: str,
        kind: type[Process],
        settings: dict[str, Any],
        env: Mapping[str, str] | None,
        launcher: Sequence[str] = HEADRACE,
    ) -> Any:
        settings = {port_setting: free_port()} | self.common | settings
        url = f"http://127.0.0.1:{settings[port_setting]}"
        return self.run(name, [*launcher, name, *flags(settings)], url, kind, env)

    def _path(self, name: str) -> Path:
        return self.directory / f"{name}-{len(self.processes)}"


def redis_program() -> str:
    """Empty where there is none."""
    return next(filter(None, map(shutil.which, REDIS_PROGRAMS)), "")


def needed(*names: str) -> str:
    """The first of these programs on PATH. Without one the test is skipped, or in CI fails."""
    import pytest  # the benchmarks do without it

    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {' or '.join(names)} on PATH")
