"""Runs a table of ops on several threads, with no Python between them.

Each thread starts on its own share of an op's tasks, so that it streams through memory, and then takes what is left
of the others'. An op is over when its tasks are, not when every thread has arrived: one that is late is not waited for.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from llvmlite import ir

from headrace_worker.engine.backends.cpu.kernels.ir import INT, LONG, VOID, Code, Operand, Value
from headrace_worker.engine.backends.cpu.kernels.ops import OP_WORDS, OpField
from headrace_worker.engine.backends.cpu.kernels.target import Target

LINE = 128  # bytes that two threads should not both write
_SPINS = 1500  # about 30 microseconds; a longer wait means that someone has lost their core
_NAPS_BEFORE_SLEEP = 8


class Control(IntEnum):
    """Words of the block that the threads share."""

    THREADS = 0
    WAKE_READ = 1  # a pipe, on which idle helpers sleep
    WAKE_WRITE = 2
    OPS = 3
    LENGTH = 4
    BATCH = 5
    COUNTERS = 6  # for each op, a line for the tasks done and one for each thread's tasks taken
    ROUNDS = 7
    OPEN = 16  # the round that helpers may join, or 0
    INSIDE = 32
    ASLEEP = 48
    PROGRESS = 64


def _read(code: Code, address: Value) -> Value:
    return Value(code, code.builder.load_atomic(code.pointer(LONG, address), "seq_cst", 8))


def _change(code: Code, how: str, address: Value, amount: Operand) -> Value:
    [value] = code.alike(amount)
    return Value(code, code.builder.atomic_rmw(how, code.pointer(LONG, address), value.raw, "seq_cst"))


def _wait_while(code: Code, target: Target, condition: Callable[[Value], Value]) -> None:
    """Spin, and then nap: an idle core lets the system move a displaced thread to it. `condition` gets the naps."""
    spins = code.variable(0)
    with code.loop(lambda: condition(spins.value - _SPINS)):
        spins.value += 1
        code.effect("pause" if target.features else "isb")
        with code.when(spins.value > _SPINS):
            code.call("usleep", INT, code.constant(INT, 1))


def _work(code: Code, target: Target) -> None:
    """Emit one thread's pass over the table: for each op, its own share of the tasks, then what others have left."""
    control, thread = code.arguments
    threads, ops, length, batch, counters = (
        code.load(LONG, control + 8 * word)
        for word in (Control.THREADS, Control.OPS, Control.LENGTH, Control.BATCH, Control.COUNTERS)
    )
    for index in code.range(0, length):
        op, done = ops + index * (8 * OP_WORDS), counters + index * (threads + 1) * LINE
        function, field, cap, each = (code.load(LONG, op + 8 * word) for word in range(OpField.ARGUMENTS))
        count = code.load(LONG, batch + field * 8)
        tasks = code.smaller(count, cap) * each
        kernel = code.pointer(ir.FunctionType(VOID, [LONG] * 5), function)
        turn = code.variable(0)
        with code.loop(lambda: (turn.value < threads) & (_read(code, done) < tasks)):  # noqa: B023
            share = (thread + turn.value) % threads
            taken, first = done + (share + 1) * LINE, (tasks * share + threads - 1) // threads
            end = (tasks * (share + 1) + threads - 1) // threads
            task, mine = code.variable(0), code.variable(0)

            def take() -> Value:
                task.value = first + _change(code, "add", taken, 1)  # noqa: B023
                return task.value < end  # noqa: B023

            with code.when(first + _read(code, taken) < end), code.loop(take):
                code.builder.call(kernel, [it.raw for it in (op, task.value, count, thread, batch)])
                mine.value += 1
            with code.when(mine.value > 0):
                _change(code, "add", done, mine.value)
            turn.value += 1
        _wait_while(code, target, lambda _: _read(code, done) < tasks)  # noqa: B023
        with code.when(thread.equals(0)):
            code.store(control + 8 * Control.PROGRESS, code.load(LONG, control + 8 * Control.PROGRESS) + 1)
    code.leave()


def _lead(code: Code, target: Target) -> None:
    """Run the table, with whichever helpers turn up."""
    [control] = code.arguments
    counters, lines = code.load(LONG, control + 8 * Control.COUNTERS), code.load(LONG, control) + 1
    for line in code.range(0, code.load(LONG, control + 8 * Control.LENGTH) * lines):
        code.store(counters + line * LINE, code.constant(LONG, 0))
    _change(code, "xchg", control + 8 * Control.OPEN, _change(code, "add", control + 8 * Control.ROUNDS, 1) + 1)
    asleep = _change(code, "xchg", control + 8 * Control.ASLEEP, 0)
    with code.when(asleep > 0):
        code.call("write", LONG, code.load(LONG, control + 8 * Control.WAKE_WRITE), counters, asleep)
    code.call("work", VOID, control, 0)
    _change(code, "xchg", control + 8 * Control.OPEN, 0)
    _wait_while(code, target, lambda _: _read(code, control + 8 * Control.INSIDE) > 0)
    code.leave()


def _help(code: Code, target: Target) -> None:
    """Emit a helper thread's endless loop: wait for a round, sleeping if none comes soon, and join in its work."""
    control, thread = code.arguments
    last, opened = code.variable(0), control + 8 * Control.OPEN

    def nothing_new() -> Value:
        return _read(code, opened) <= last.value

    with code.loop(lambda: thread > 0):
        _wait_while(code, target, lambda naps: nothing_new() & (naps < _NAPS_BEFORE_SLEEP))
        with code.when(nothing_new()):
            _change(code, "add", control + 8 * Control.ASLEEP, 1)
            with code.when(nothing_new()):
                code.call("read", LONG, code.load(LONG, control + 8 * Control.WAKE_READ), code.stack(1), 1)
        _change(code, "add", control + 8 * Control.INSIDE, 1)
        current = _read(code, opened)
        with code.when(current > last.value):
            last.value = current
            code.call("work", VOID, control, thread)
        _change(code, "sub", control + 8 * Control.INSIDE, 1)
    code.leave()


def emit(module: Any, target: Target) -> None:
    _work(Code(module, "work", 2), target)
    _lead(Code(module, "lead", 1), target)
    _help(Code(module, "help", 2), target)
