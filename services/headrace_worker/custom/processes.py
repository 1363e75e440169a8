"""The worker's hold on the host and on the jobs' processes."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import psutil

from headrace.messages import TaskCard
from headrace.service import CannotStart
from headrace_worker.custom.job_process import SHOW_STACK, kill_descendants
from headrace_worker.custom.link import Alive, Failed, Link, Loaded, Message
from headrace_worker.engine.interface import Dead

log = logging.getLogger(__name__)

BEATS = 4  # that a process may miss in a row
_GRACE_SECONDS = 2  # for a cancelled step to clean up, before its process is killed


class Blocked(Exception):
    """A job's event loop has stopped turning."""


class Host:
    """Starts the host of users' modules. Closing it ends every job's process, and so does this one's death."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._control, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "headrace_worker.custom.host", str(theirs.fileno()), *modules]
        # With one seed of hashes, a set has the same order in a replay on another worker.
        env = os.environ | {"PYTHONHASHSEED": "0"}
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=env, start_new_session=True
            )
        self._link: Link | None = None

    async def load(self) -> list[TaskCard]:
        """Wait for the modules to be imported. Raises CannotStart."""
        self._link = await Link.over(self._control.dup())
        message = await self._link.receive()
        if isinstance(message, Loaded):
            return message.cards
        if isinstance(message, Failed) and message.traceback:
            log.error("the import failed here:\n%s", message.traceback.rstrip())
        raise CannotStart(message.message if isinstance(message, Failed) else "importing the task modules crashed")

    async def watch(self) -> None:
        """Raise Dead when the host dies."""
        assert self._link
        await self._link.receive()
        raise Dead("the process that imported the task modules has died")

    @asynccontextmanager
    async def fork(self, beat_seconds: float) -> AsyncIterator["JobProcess"]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = JobProcess(await Link.over(ours), beat_seconds)
            try:
                while not self._hand_over(theirs):
                    await asyncio.sleep(0.05)
            except BaseException:
                process.end()
                raise
        try:
            yield process
        finally:
            process.end()

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._control.close()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _hand_over(self, connection: socket.socket) -> bool:
        """False while the host is behind with its forks, or has died and the worker is about to stop."""
        try:
            return bool(socket.send_fds(self._control, [b"."], [connection.fileno()]))
        except OSError:
            return False


class JobProcess:
    def __init__(self, link: Link, beat_seconds: float) -> None:
        self.send = link.send
        self._link, self._beat_seconds = link, beat_seconds
        self._process: psutil.Process | None = None

    async def receive(self) -> Message | None:
        """The next message other than a heartbeat, or None if the process has died. Raises Blocked.

        Silence is counted in beats, not by the clock, so that a worker that was frozen does not blame its jobs.
        """
        missed = 0
        while missed < BEATS:
            try:
                async with asyncio.timeout(self._beat_seconds):
                    message = await self._link.receive()
            except TimeoutError:
                missed += self._process is not None  # until then it only waits for its turn to be forked
                continue
            if not isinstance(message, Alive):
                return message
            missed = 0
            with suppress(psutil.NoSuchProcess):
                self._process = self._process or psutil.Process(message.pid)
        with suppress(psutil.NoSuchProcess):
            assert self._process
            self._process.send_signal(SHOW_STACK)
        raise Blocked

    def end(self) -> None:
        """Hang up, which cancels whatever the task still does, and kill what is left a little later."""
        self._link.close()
        if self._process:
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, _kill, self._process)


def _kill(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        kill_descendants(process)
        process.kill()
