"""Keeps child processes running, and stops them in order. A watchdog ends each one if its parent dies."""

import asyncio
import logging
import os
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from headrace.service import together
from headrace_cli.failure import ERROR_FD, PERMANENT, Exit, Failure

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 8.0  # from SIGTERM to SIGKILL
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_STEADY_SECONDS = 10.0  # a child that lived this long is not in a crash loop
_STARTUP_ATTEMPTS = 3
_CAUSE_BYTES = 4096

# The watchdog is a shell whose input only the parent holds open. `read` returns when the parent dies, even of SIGKILL,
# and the shell then kills its process group. So the child need not cooperate: it may be frozen, or be Redis. If the
# shell itself is frozen, the kernel wakes it when its group is orphaned.
_WATCHDOG = "trap '' HUP INT TERM; read _; kill -s KILL 0"


class WatchedProcess:
    """A child that shares a process group with only its watchdog, so Ctrl-C reaches the parent and not the child."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._watchdog = subprocess.Popen(["/bin/sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, process_group=0)
        try:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, process_group=self._watchdog.pid, **options
            )
        except BaseException:
            self._watchdog.communicate()
            raise

    def ended(self) -> bool:
        """Whether the child has exited, or has lost its watchdog and so could outlive the parent."""
        return self.process.poll() is not None or self._watchdog.poll() is not None

    def ask_to_stop(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        self.process.send_signal(signal.SIGCONT)

    def close(self) -> int:
        """Kill what is left of the child and its descendants, and return its exit status."""
        # Once both are reaped, the group's id may have been reused.
        if self._watchdog.returncode is None or self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
        return self.process.wait()


def stop_all(children: Sequence[WatchedProcess], grace_seconds: float) -> None:
    """Send SIGTERM, and kill whatever still runs when the grace period ends or a Ctrl-C cuts it short."""
    try:
        for child in children:
            child.ask_to_stop()
        deadline = time.monotonic() + grace_seconds
        while not all(child.ended() for child in children) and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        for child in children:
            child.close()


@dataclass(frozen=True)
class Child:
    name: str
    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # added to this process's own
    cwd: Path | None = None
    pass_fds: Sequence[int] = ()
    log_file: Path | None = None  # for its output, which otherwise joins this process's
    # Awaited before each start, with the last exit status. It returns True if that exit was not the child's fault.
    prepare: Callable[[int | None], Awaitable[bool]] | None = None

    def spawn(self, error_pipe: int) -> WatchedProcess:
        env = {**os.environ, **self.env, ERROR_FD: str(error_pipe)}
        options = {"env": env, "cwd": self.cwd, "pass_fds": [*self.pass_fds, error_pipe]}
        if self.log_file is None:
            return WatchedProcess(self.command, **options)
        with self.log_file.open("ab") as output:
            return WatchedProcess(self.command, stdout=output, stderr=output, **options)

    def log_hint(self) -> str:
        """Point to the log of a child that reported no cause, and quote its last line."""
        if self.log_file is None:
            return "its log is above"
        with self.log_file.open("rb") as output:
            output.seek(max(0, self.log_file.stat().st_size - _CAUSE_BYTES))
            lines = output.read().decode(errors="replace").strip().splitlines()
        return f"{self.log_file} ends: {lines[-1]}" if lines else f"{self.log_file} is empty"


class Supervisor:
    """Restarts children that die. Leaving the context stops them a tier at a time, the last started first."""

    def __init__(self) -> None:
        # Until the stack has been ready, a child that keeps dying is a failure to start. After that it is always
        # restarted, because one bad prompt can kill a worker several times.
        self.has_been_ready = False
        self._tiers: list[list[str]] = []
        self._running: dict[str, WatchedProcess] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for tier in reversed(self._tiers):
            stop_all([self._running[name] for name in tier if name in self._running], _GRACE_SECONDS)

    async def supervise(self, children: Sequence[Child]) -> None:
        """Run these children as a new tier until cancelled. Raise Failure if restarting one would not help."""
        self._tiers.append([child.name for child in children])
        await together(*map(self._restart_forever, children))

    async def supervise_another(self, child: Child) -> None:
        """Add a child to the latest tier, and run it until cancelled."""
        if child.name not in self._tiers[-1]:
            self._tiers[-1].append(child.name)
        await self._restart_forever(child)

    async def stop(self, child: Child) -> None:
        """Stop one child. Cancel the task that supervises it first, or that would start it again."""
        if running := self._running.pop(child.name, None):
            await asyncio.to_thread(stop_all, [running], _GRACE_SECONDS)

    async def _restart_forever(self, child: Child) -> None:
        deaths, pause = 0, _FIRST_PAUSE
        status: int | None = None
        while True:
            if child.prepare and await child.prepare(status):
                deaths, pause = 0, _FIRST_PAUSE
            started = time.monotonic()
            (status, cause), deaths = await self._run_once(child), deaths + 1
            ending = f"{child.name} {_describe(status)}" + f" ({cause})" * bool(cause)
            if status in PERMANENT:
                raise Failure(f"{child.name} cannot start: {cause or child.log_hint()}", Exit(status))
            if deaths >= _STARTUP_ATTEMPTS and not self.has_been_ready:
                hint = "it may be out of memory" if status == -signal.SIGKILL else child.log_hint()
                raise Failure(f"{ending}, {deaths} times while starting; {hint}", Exit.CANNOT_START)
            if time.monotonic() - started > _STEADY_SECONDS:
                pause = _FIRST_PAUSE
            hint = f"; its log is {child.log_file}" if child.log_file and status > 0 else ""
            log.warning("%s; starting it again in %.1f s%s", ending, pause, hint)
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _run_once(self, child: Child) -> tuple[int, str]:
        """Run the child until it ends, and return its exit status and the cause that it reported."""
        read_end, write_end = os.pipe()
        with open(read_end, "rb", buffering=0) as error_pipe:
            with open(write_end, "wb"):
                running = self._running[child.name] = child.spawn(write_end)
            while not running.ended():
                await asyncio.sleep(_POLL_SECONDS)
            os.set_blocking(read_end, False)
            return running.close(), (error_pipe.read(_CAUSE_BYTES) or b"").decode(errors="replace")


def _describe(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"died of signal {-status} ({signal.strsignal(-status)})"
