"""Compiles and tries clients' grammars in processes of their own.

The compiler recurses on the native stack, so a long chain of `$ref`s crashes whichever process runs it. Trying each
grammar here first protects the gateway, and the worker that would compile it beside a batch.
"""

import json
import random
import signal
import sys
import threading
from contextlib import suppress
from subprocess import PIPE, Popen

import llguidance

_SECONDS = 3
_STACK = 2 << 20  # well under a worker thread's, so that what compiles here compiles there
_WALKS, _WALK_BYTES = 3, 256
LARGE = 4096  # characters; a smaller grammar is only compiled, since it seldom meets the parser's limits


class Checker:
    """Each check at one time has its own process, so a slow grammar holds up no other. One process is kept."""

    def __init__(self) -> None:
        self._idle: list[Popen[bytes]] = []

    def unsupported_reason(self, grammar: str) -> str:
        """Compile the grammar, and return why it cannot be used, or "" if it can. This blocks."""
        process = self._process()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(grammar).encode() + b"\n")
            process.stdin.flush()
        if (verdict := process.stdout.readline()) and not self._idle:
            self._idle.append(process)
        else:
            process.communicate()
        return str(json.loads(verdict)) if verdict else "it is too large or too deeply nested to compile"

    def _process(self) -> Popen[bytes]:
        with suppress(IndexError):
            if (process := self._idle.pop()).poll() is None:
                return process
        return Popen([sys.executable, "-P", __file__], stdin=PIPE, stdout=PIPE, start_new_session=True)


def _unsupported_reason(grammar: str) -> str:
    """Some limits of the parser are met only while it reads. A grammar is refused if every random text meets one."""
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    if matcher.is_error():  # which may only mean that it names tokens of a model
        return llguidance.LLMatcher.validate_grammar(grammar)
    errors = [_walk(matcher.deep_copy(), random.Random(seed)) for seed in range(_WALKS * (len(grammar) > LARGE))]
    return f"it has too many alternatives at one point ({errors[0]})" if errors and all(errors) else ""


def _walk(matcher: llguidance.LLMatcher, chance: random.Random) -> str:
    """Feed it bytes that it allows, and return the parser's error if that gives up."""
    for _ in range(_WALK_BYTES):
        bits = int.from_bytes(matcher.compute_bitmask()[:32], "little")
        if matcher.is_stopped() or not (allowed := [byte for byte in range(256) if bits >> byte & 1]):
            break
        closes = ord('"') in allowed and chance.random() < 0.5  # or it would never get out of a string
        matcher.consume_token(ord('"') if closes else chance.choice(allowed))
    return matcher.get_error().partition("\n")[0].partition(";")[0]


def _serve() -> None:
    """Answer each grammar on stdin with a line on stdout. The alarm kills a compiler that takes too long."""
    for line in sys.stdin.buffer:
        signal.alarm(_SECONDS)
        reason = _unsupported_reason(json.loads(line))
        signal.alarm(0)
        print(json.dumps(reason[:1000]), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK)
    threading.Thread(target=_serve).start()
