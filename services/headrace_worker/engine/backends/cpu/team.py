"""The threads that run ops, and their memory. A process has one team, so a draft and its target share the cores."""

import ctypes
import errno
import mmap
import os
import threading
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.backends.cpu.compiler import Compiled
from headrace_worker.engine.backends.cpu.kernels.dispatch import LINE, Control
from headrace_worker.engine.backends.cpu.kernels.ops import OP_WORDS, Op
from headrace_worker.engine.backends.cpu.kernels.target import Target

_HUGE = 2 << 20


class Block:
    """Zeroed, aligned memory. It is resident only where it is touched, in huge pages if the system has them."""

    def __init__(self, size: int) -> None:
        alignment = _HUGE if size >= _HUGE else 1
        try:
            self._map = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"cannot map {size >> 20} MB") if error.errno == errno.ENOMEM else error from error
        with suppress(AttributeError, OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(self._map, np.uint8)
        skipped = -whole.ctypes.data % alignment
        self.bytes = whole[skipped : skipped + size]
        self.address: int = self.bytes.ctypes.data

    @property
    def floats(self) -> NDArray[np.float32]:
        return self.bytes.view(np.float32)

    def discard(self) -> None:
        self._map.madvise(mmap.MADV_DONTNEED)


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
        """Run a program on all threads, with the GIL released. `batch` is the fields of `Batch`, in order."""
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
