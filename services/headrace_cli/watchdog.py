"""A child process that cannot outlive its parent, however the parent ends."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# Only the parent holds the other end of this shell's input, so `read` returns when the parent dies, even of SIGKILL.
# The child need not cooperate: it may be frozen, or Redis. If the shell itself is frozen, the kernel wakes it then,
# with a SIGHUP for its orphaned group.
_WATCHDOG = "trap '' HUP INT TERM; read _; kill -s KILL 0"


class WatchedProcess:
    """The child shares a process group with its watchdog alone, so Ctrl-C reaches only the parent."""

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
        """A child that has lost its watchdog counts as ended, since it is no longer tethered."""
        return self.process.poll() is not None or self._watchdog.poll() is not None

    def ask_to_stop(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        self.process.send_signal(signal.SIGCONT)

    def close(self) -> int:
        """Kill what is left of the child and its descendants, and return its exit status."""
        # Once both are reaped, the group's number may be another's.
        if self._watchdog.returncode is None or self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
        return self.process.wait()
