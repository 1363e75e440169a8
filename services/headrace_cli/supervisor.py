"""Keeps child processes running, and stops them in order."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from headrace.service import together
from headrace_cli.failure import PARTING_FD, PERMANENT, Exit, Failure
from headrace_cli.watchdog import WatchedProcess

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 8.0  # from SIGTERM to SIGKILL
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_STEADY_SECONDS = 10.0  # a child that lived this long is not in a crash loop
_TRIES_TO_COME_UP = 3
_CAUSE_BYTES = 4096


@dataclass(frozen=True)
class Child:
    name: str
    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # added to this process's own
    cwd: Path | None = None
    pass_fds: Sequence[int] = ()
    log_file: Path | None = None  # for its output, which otherwise joins this process's

    def spawn(self, parting: int) -> WatchedProcess:
        env = {**os.environ, **self.env, PARTING_FD: str(parting)}
        options = {"env": env, "cwd": self.cwd, "pass_fds": [*self.pass_fds, parting]}
        if self.log_file is None:
            return WatchedProcess(self.command, **options)
        with self.log_file.open("ab") as output:
            return WatchedProcess(self.command, stdout=output, stderr=output, **options)

    def last_words(self) -> str:
        """For a child that gave no cause."""
        if self.log_file is None:
            return "its log is above"
        with self.log_file.open("rb") as output:
            output.seek(max(0, self.log_file.stat().st_size - _CAUSE_BYTES))
            lines = output.read().decode(errors="replace").strip().splitlines()
        return f"{self.log_file} ends: {lines[-1]}" if lines else f"{self.log_file} is empty"


class Supervisor:
    """A context: leaving it stops the children, a tier at a time, the last started first."""

    def __init__(self) -> None:
        # At first, a child that keeps dying is a failure to start. Once the stack has been ready, one bad prompt can
        # kill a worker several times over, and the worker has to come back each time.
        self.has_been_ready = False
        self._tiers: list[list[str]] = []
        self._running: dict[str, WatchedProcess] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for tier in reversed(self._tiers):
            children = [self._running[name] for name in tier if name in self._running]
            for child in children:
                child.ask_to_stop()
            deadline = time.monotonic() + _GRACE_SECONDS
            while not all(child.ended() for child in children) and time.monotonic() < deadline:
                time.sleep(0.01)
            for child in children:
                child.close()

    async def keep(self, children: Sequence[Child]) -> None:
        """Run one tier until cancelled. Raises Failure for a child that starting again would not help."""
        self._tiers.append([child.name for child in children])
        await together(*map(self._keep, children))

    async def keep_another(self, child: Child) -> None:
        """Like `keep`, but as one more of the latest tier."""
        if child.name not in self._tiers[-1]:
            self._tiers[-1].append(child.name)
        await self._keep(child)

    async def stop(self, child: Child) -> None:
        """Once nothing keeps it any more."""
        if running := self._running.get(child.name):
            running.ask_to_stop()
            deadline = time.monotonic() + _GRACE_SECONDS
            while not running.ended() and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
            self._running.pop(child.name).close()

    async def _keep(self, child: Child) -> None:
        deaths, pause = 0, _FIRST_PAUSE
        while True:
            born = time.monotonic()
            (status, cause), deaths = await self._live(child), deaths + 1
            news = f"{child.name} {_describe(status)}" + f" ({cause})" * bool(cause)
            if status in PERMANENT:
                raise Failure(f"{child.name} cannot start: {cause or child.last_words()}", Exit(status))
            if deaths >= _TRIES_TO_COME_UP and not self.has_been_ready:
                hint = "it may be out of memory" if status == -signal.SIGKILL else child.last_words()
                raise Failure(f"{news}, {deaths} times while starting; {hint}", Exit.CANNOT_START)
            if time.monotonic() - born > _STEADY_SECONDS:
                pause = _FIRST_PAUSE
            log.warning("%s; starting it again in %.1f s", news, pause)
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _live(self, child: Child) -> tuple[int, str]:
        """Runs it once. Returns its status, and the cause that it gave."""
        ours, theirs = os.pipe()
        with open(ours, "rb", buffering=0) as parting:
            with open(theirs, "wb"):
                running = self._running[child.name] = child.spawn(theirs)
            while not running.ended():
                await asyncio.sleep(_POLL_SECONDS)
            os.set_blocking(ours, False)
            return running.close(), (parting.read(_CAUSE_BYTES) or b"").decode(errors="replace")


def _describe(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"died of signal {-status} ({signal.strsignal(-status)})"
