"""Compiles clients' grammars in a process of its own.

The compiler recurses on the native stack, so a long chain of `$ref`s crashes whichever process runs it. Trying each
grammar here first protects the gateway, and the worker that would compile it in the middle of a batch.
"""

import json
import signal
import sys
import threading
from contextlib import suppress
from subprocess import PIPE, Popen

import llguidance

_SECONDS = 3
_STACK = 2 << 20  # well under a worker thread's, so that what compiles here compiles there


class Checker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Popen[bytes] | None = None

    def unsupported_reason(self, grammar: str) -> str:
        """Compile the grammar, and return why it cannot be used, or "" if it can. This blocks."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                command = [sys.executable, "-P", __file__]
                self._process = Popen(command, stdin=PIPE, stdout=PIPE, start_new_session=True)
            assert self._process.stdin and self._process.stdout
            with suppress(BrokenPipeError):
                self._process.stdin.write(json.dumps(grammar).encode() + b"\n")
                self._process.stdin.flush()
            if verdict := self._process.stdout.readline():
                return str(json.loads(verdict))
            self._process.communicate()
            return "it is too large or too deeply nested to compile"


def _serve() -> None:
    """Answer each grammar on stdin with a line on stdout. The alarm kills a compiler that takes too long."""
    for line in sys.stdin.buffer:
        signal.alarm(_SECONDS)
        reason = llguidance.LLMatcher.validate_grammar(json.loads(line))
        signal.alarm(0)
        print(json.dumps(reason[:1000]), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK)
    threading.Thread(target=_serve).start()
