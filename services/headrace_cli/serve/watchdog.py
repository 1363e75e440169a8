"""The parent watchdog: a child process cannot outlive its parent, however the parent ends."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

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
