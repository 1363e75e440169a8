"""Compiles clients' grammars in a process of its own.

The compiler recurses on the native stack, so a long chain of `$ref`s ends whichever process runs it. Here that is
neither the gateway nor, later, a worker with a batch in hand.
"""

import json
import signal
import sys
import threading
from contextlib import suppress
from subprocess import PIPE, Popen

import llguidance

_SECONDS = 3
_STACK = 2 << 20  # well under what a worker's thread has


class Checker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Popen[bytes] | None = None

    def objection(self, grammar: str) -> str:
        """Why the grammar cannot be used, or nothing. It blocks."""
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
    """Until the gateway's end of the pipe closes."""
    for line in sys.stdin.buffer:
        signal.alarm(_SECONDS)
        objection = llguidance.LLMatcher.validate_grammar(json.loads(line))
        signal.alarm(0)
        print(json.dumps(objection[:1000]), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK)
    threading.Thread(target=_serve).start()
