"""Runs work on clients' grammars and schemas in child processes, with limits on time, memory and stack.

Compilers and validators recurse on the native stack, and a regex can backtrack for years. No thread can be stopped in
either case, but a process can.
"""

import json
import resource
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from subprocess import PIPE, Popen
from typing import Any

SECONDS = 3  # of processor time, so that the outcome does not depend on the machine's load
_MEMORY = 1 << 30
_STACK = 2 << 20  # well under a worker thread's, so that a grammar that compiles here compiles there
_KEPT = 2  # idle processes

_idle: list[Popen[bytes]] = []


class LimitExceeded(Exception):
    """The work ran out of time, memory or stack."""


def sandboxed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a module's function in a child process. Its arguments and its result travel as JSON.

    This blocks. Calls at the same time each have their own process, so a slow one holds up no other.
    """
    process = _process()
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        process.stdin.write(json.dumps([f"{function.__module__}:{function.__name__}", arguments]).encode() + b"\n")
        process.stdin.flush()
    if (result := process.stdout.readline()) and len(_idle) < _KEPT:
        _idle.append(process)
    else:
        process.communicate()
    if not result:
        raise LimitExceeded
    return json.loads(result)


def _process() -> Popen[bytes]:
    with suppress(IndexError):
        if (process := _idle.pop()).poll() is None:
            return process
    return Popen([sys.executable, "-P", __file__], stdin=PIPE, stdout=PIPE, start_new_session=True)


def _serve() -> None:
    """Answer each call on stdin with a line on stdout. The timer's signal kills the process."""
    with suppress(MemoryError, RecursionError):
        for line in sys.stdin.buffer:
            name, arguments = json.loads(line)
            function = resolve_name(name)
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            result = json.dumps(function(*arguments))
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(result, flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(10_000)
    threading.stack_size(_STACK)
    threading.Thread(target=_serve).start()
