"""The threads that run ops. A process has one team, so that a draft and its target never compete for a core."""

import ctypes
import os
import threading
from array import array
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from headrace_worker.engine.backends.cpu.compiler import Compiled
from headrace_worker.engine.backends.cpu.kernels.dispatch import LINE, Control
from headrace_worker.engine.backends.cpu.kernels.ops import OP_WORDS, Op
from headrace_worker.engine.backends.cpu.kernels.target import Target
from headrace_worker.engine.backends.cpu.memory import Block


class Team:
    def __init__(self, target: Target, threads: int, cache_dir: Path) -> None:
        self.target, self.threads = target, threads
        self.compiled = Compiled(target, cache_dir)
        self._block = Block(8 * (max(Control) + 1))
        self._control = self._block.bytes.data.cast("q")
        self._control[Control.THREADS] = threads
        self._control[Control.WAKE_READ], self._control[Control.WAKE_WRITE] = os.pipe()
        self._lead = ctypes.CFUNCTYPE(None, ctypes.c_int64)(self.compiled.address("lead"))
        self._turn = threading.Lock()
        for thread in range(1, threads):
            threading.Thread(target=self._help, args=(thread,), name=f"kernels-{thread}", daemon=True).start()

    @property
    def progress(self) -> int:
        return self._control[Control.PROGRESS]

    def run(self, program: "Program", *batch: int) -> None:
        """`batch` is the fields of `Batch`, in order. The GIL is released meanwhile."""
        fields, control = array("q", batch), self._control
        with self._turn:
            control[Control.OPS], control[Control.LENGTH] = program.table.buffer_info()[0], program.length
            control[Control.BATCH], control[Control.COUNTERS] = fields.buffer_info()[0], program.counters.address
            self._lead(self._block.address)

    def _help(self, thread: int) -> None:
        ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(self.compiled.address("help"))(
            self._block.address, thread
        )


class Program:
    def __init__(self, team: Team, ops: Sequence[Op]) -> None:
        self.length = len(ops)
        self.table = array("q")
        for op in ops:
            self.table.extend([team.compiled.address(op.kernel), *op.words, *[0] * (OP_WORDS - 1 - len(op.words))])
        self.counters = Block(len(ops) * (team.threads + 1) * LINE)


@cache
def team_for(target: Target, threads: int, cache_dir: Path) -> Team:
    return Team(target, threads, cache_dir)
