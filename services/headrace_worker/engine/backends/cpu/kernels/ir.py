"""Just enough of a language over llvmlite to write vector kernels legibly.

Addresses are plain integers, in bytes. No fast-math flag is ever set, so LLVM keeps each sum in the order written.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

Type = Any
LANES = 16  # a vector has this many on every processor; LLVM splits it where registers are narrower

BYTE, SHORT, INT, LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))
HALF, FLOAT, VOID = ir.HalfType(), ir.FloatType(), ir.VoidType()

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LN2_HIGH = 355 / 512
_NEGLIGIBLE = -60.0  # exp of less is 0, which keeps slow subnormal numbers out of later sums


def vector(element: Type, lanes: int = LANES) -> Type:
    return ir.VectorType(element, lanes)


HALVES, FLOATS, SHORTS, INTS = (vector(element) for element in (HALF, FLOAT, SHORT, INT))


def _element(kind: Type) -> Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _is_float(kind: Type) -> bool:
    return not isinstance(_element(kind), ir.IntType)


def _bits(kind: Type) -> int:
    return {HALF: 16, FLOAT: 32}.get(_element(kind)) or int(_element(kind).width)


def _suffix(kind: Type) -> str:
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return f"{lanes}{'f' if _is_float(kind) else 'i'}{_bits(kind)}"


def _operator(on_integers: str, on_floats: str = "", swap: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        left, right = self.code.alike(other, self) if swap else self.code.alike(self, other)
        emit = getattr(self.code.builder, on_floats if _is_float(left.type) else on_integers)
        return Value(self.code, emit(left.raw, right.raw))

    return apply


def _comparison(symbol: str) -> Callable[["Value", "Operand"], "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        left, right = self.code.alike(self, other)
        emit = self.code.builder.fcmp_ordered if _is_float(left.type) else self.code.builder.icmp_signed
        return Value(self.code, emit(symbol, left.raw, right.raw))

    return apply


class Value:
    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw, self.type = code, raw, raw.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", swap=True)
    __mod__, __lshift__, __rshift__ = _operator("urem"), _operator("shl"), _operator("lshr")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs; use Code.when")

    def __getitem__(self, lane: int) -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.raw, INT(lane)))

    def to(self, kind: Type, *, signed: bool = True) -> "Value":
        """The same number in another type."""
        wider = _bits(kind) > _bits(self.type)
        if _is_float(self.type):
            name = ("fpext" if wider else "fptrunc") if _is_float(kind) else "fptosi"
        else:
            name = "sitofp" if _is_float(kind) else ("sext" if signed else "zext") if wider else "trunc"
        return Value(self.code, getattr(self.code.builder, name)(self.raw, kind))

    def view(self, kind: Type) -> "Value":
        """The same bits as another type."""
        return Value(self.code, self.code.builder.bitcast(self.raw, kind))

    def pick(self, lanes: Sequence[int], more: "Value | None" = None) -> "Value":
        """Shuffle: select these lanes from this vector followed by `more`."""
        mask = ir.Constant(vector(INT, len(lanes)), list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, (self if more is None else more).raw, mask))

    def spread(self, lanes: int = LANES) -> "Value":
        single = self.code.builder.insert_element(ir.Constant(vector(self.type, 1), None), self.raw, INT(0))
        return Value(self.code, single).pick([0] * lanes)

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce all lanes to one, by combining halves."""
        value = self
        while (half := value.type.count // 2) > 0:
            value = combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return value[0]

    def total(self) -> "Value":
        return self.fold(lambda left, right: left + right)


Operand = Value | int | float


class Variable:
    def __init__(self, code: "Code", initial: Value) -> None:
        self._code, self._slot = code, code.entry.alloca(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.raw, self._slot)


class Code:
    """The body of one function, whose arguments are all 64-bit integers."""

    def __init__(self, module: Any, name: str, arguments: int) -> None:
        self.module = module
        function = ir.Function(module, ir.FunctionType(VOID, [LONG] * arguments), name)
        function.attributes.add("noinline")
        self.entry = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.entry.position_before(self.entry.branch(self.builder.block))
        self.arguments = [Value(self, argument) for argument in function.args]

    def leave(self) -> None:
        self.builder.ret_void()

    def constant(self, kind: Type, number: float | Sequence[float]) -> Value:
        if isinstance(number, Sequence):
            return Value(self, ir.Constant(kind, list(number)))
        number = float(number) if _is_float(kind) else number
        return Value(self, ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number))

    def alike(self, *operands: Operand) -> list[Value]:
        """Bring operands to one type: numbers and scalars take that of the widest."""
        kinds = [operand.type for operand in operands if isinstance(operand, Value)] or [LONG]
        kind = next((kind for kind in kinds if isinstance(kind, ir.VectorType)), kinds[0])
        values = [operand if isinstance(operand, Value) else self.constant(kind, operand) for operand in operands]
        return [value if value.type == kind else value.spread(kind.count) for value in values]

    def variable(self, initial: Operand, kind: Type = LONG) -> Variable:
        return Variable(self, initial if isinstance(initial, Value) else self.constant(kind, initial))

    def stack(self, size: int) -> Value:
        slot = self.entry.alloca(BYTE, size)
        slot.align = 64
        return Value(self, self.builder.ptrtoint(slot, LONG))

    def pointer(self, kind: Type, address: Value) -> Any:
        return self.builder.inttoptr(address.raw, kind.as_pointer())

    def load(self, kind: Type, address: Value) -> Value:
        return Value(self, self.builder.load(self.pointer(kind, address), align=1))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, self.pointer(value.type, address), align=1)

    def index(self, address: Value, at: Operand = 0) -> Value:
        """Load an entry of an array of 32-bit integers."""
        return self.load(INT, address + at * 4).to(LONG)

    def prefetch(self, address: Value) -> None:
        """Prefetch into the second-level cache. Any address will do: it never faults."""
        hints = (self.constant(INT, hint) for hint in (0, 2, 1))
        self.call("llvm.prefetch.p0", VOID, Value(self, self.pointer(BYTE, address)), *hints)

    def call(self, name: str, result: Type, *arguments: Operand) -> Value:
        values = [it if isinstance(it, Value) else self.constant(LONG, it) for it in arguments]
        signature = ir.FunctionType(result, [value.type for value in values])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(function, [value.raw for value in values]))

    def assembly(self, text: str, constraints: str, *arguments: Value) -> Value:
        """Emit inline assembly whose result has its first argument's type."""
        signature = ir.FunctionType(arguments[0].type, [it.type for it in arguments])
        return Value(self, self.builder.asm(signature, text, constraints, [it.raw for it in arguments], False))

    def effect(self, text: str, *arguments: Operand) -> None:
        """Emit inline assembly that takes integers, may read and write memory, and stays where it is written."""
        signature, constraints = ir.FunctionType(VOID, [LONG] * len(arguments)), "r," * len(arguments) + "~{memory}"
        self.builder.asm(signature, text, constraints, [it.raw for it in self.alike(*arguments)], True)

    def math(self, name: str, *operands: Operand) -> Value:
        """Call one of LLVM's intrinsics: fma, sqrt, fabs, ceil, smin and so on."""
        values = self.alike(*operands)
        return self.call(f"llvm.{name}.{_suffix(values[0].type)}", values[0].type, *values)

    def choose(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        return Value(self, self.builder.select(condition.raw, *(it.raw for it in self.alike(then, otherwise))))

    def larger(self, value: Value, bound: Operand) -> Value:
        """Return the maximum, or `bound` where `value` is not a number."""
        return self.choose(value > bound, value, bound)

    def smaller(self, value: Value, bound: Operand) -> Value:
        return self.choose(value < bound, value, bound)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(after)

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """A loop in the kernel: the body of the Python `for` is emitted once."""
        counter = self.variable(start)
        with self.loop(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def cases(self, value: Value, most: int) -> Iterator[int]:
        """The body of the Python `for` is emitted for each value from 1 to `most`, and the matching one runs."""
        for case in range(1, most + 1):
            with self.when(value.equals(case)):
                yield case


def nearest(x: Value) -> Value:
    """Round to the nearest integer. Only the low 22 bits of the result are meaningful."""
    return (x + _ROUNDER).view(INTS)


def exp(x: Value) -> Value:
    """The exponential. Like `log`, it uses basic operations alone, so that every processor gives the same bits."""
    code = x.code
    bounded = code.smaller(code.larger(x, _NEGLIGIBLE), -_NEGLIGIBLE)
    shifted = code.math("fma", bounded, 1 / math.log(2), _ROUNDER)
    power = shifted - _ROUNDER
    rest = code.math("fma", power, _LN2_HIGH - math.log(2), code.math("fma", power, -_LN2_HIGH, bounded))
    series = code.constant(FLOATS, 1 / 120)
    for order in (4, 3, 2, 1, 0):
        series = code.math("fma", series, rest, 1 / math.factorial(order))
    return code.choose(x > _NEGLIGIBLE, (series.view(INTS) + (shifted.view(INTS) << 23)).view(FLOATS), 0)


def log(x: Value) -> Value:
    """The natural logarithm of positive numbers. Its error is relative, also near 1."""
    code, bits = x.code, x.view(INTS)
    power = ((bits + (0x3F800000 - 0x3F3504F3)) >> 23) - 127  # leaves a factor between sqrt(1/2) and sqrt(2)
    factor = (bits - (power << 23)).view(FLOATS)
    ratio = (factor - 1) / (factor + 1)
    series = code.constant(FLOATS, 2 / 7)
    for order in (5, 3, 1):
        series = code.math("fma", series, ratio * ratio, 2 / order)
    return code.math("fma", power.to(FLOATS), math.log(2), series * ratio)
