"""A step is a table of ops. An op is a kernel with its arguments, split into tasks that any thread may run."""

import inspect
import struct
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from headrace_worker.engine.backends.cpu.kernels.ir import FLOAT, INT, LONG, Code, Value
from headrace_worker.engine.backends.cpu.kernels.target import Target

OP_WORDS = 24


class OpField(IntEnum):
    FUNCTION = 0
    COUNT = 1  # which field of the batch counts its work
    CAP = 2  # it has min(count, cap) * each tasks
    EACH = 3
    ARGUMENTS = 4


class Batch(IntEnum):
    """All that changes from one step to the next."""

    ROWS = 0  # tokens; those whose logits are wanted come first
    OUTPUTS = 1
    TILES = 2  # runs of one sequence's rows that attend together, in the rows' order
    OUTPUT_TILES = 3
    ROW_LIST = 4  # for each row: token, position, and where its page table starts
    TILE_LIST = 5  # for each tile: first row, rows
    PAGE_TABLES = 6


@dataclass(frozen=True)
class Task:
    """What a kernel knows, besides its op's arguments."""

    code: Code
    target: Target
    number: Value
    count: Value
    thread: Value
    batch: Value

    def field(self, name: Batch) -> Value:
        return self.code.load(LONG, self.batch + 8 * name)

    def row(self, row: Value) -> tuple[Value, Value, Value]:
        """Load a row's token, its position and the address of its page table."""
        token, position, table = (self.code.index(self.field(Batch.ROW_LIST), row * 3 + at) for at in range(3))
        return token, position, self.field(Batch.PAGE_TABLES) + table * 4


def as_float(argument: Value) -> Value:
    """Read an op's argument that was given as a float."""
    return argument.to(INT).view(FLOAT)


class Kernel:
    """Decorates a function of a Task and the op's arguments."""

    def __init__(self, write: Callable[..., None]) -> None:
        self.name = write.__name__
        self._write = write
        self._parameters = list(inspect.signature(write).parameters)[1:]

    def emit(self, module: Any, target: Target) -> None:
        code = Code(module, self.name, 5)
        op, *rest = code.arguments
        arguments = [code.load(LONG, op + 8 * (OpField.ARGUMENTS + at)) for at in range(len(self._parameters))]
        self._write(Task(code, target, *rest), *arguments)
        code.leave()

    def op(self, count: Batch, *, each: int = 1, cap: int = 2**31, **arguments: float) -> "Op":
        numbers = [arguments[name] for name in self._parameters]
        words = [struct.unpack("i", struct.pack("f", it))[0] if isinstance(it, float) else it for it in numbers]
        return Op(self.name, [count, cap, each, *words])


@dataclass(frozen=True)
class Op:
    kernel: str
    words: list[int]  # from OpField.COUNT on
