"""Makes Triton's interpreter batch-invariant, and several times faster.

Most of its time goes on the front end, which checks and promotes types and then asks a builder for NumPy operations.
That front end is also the compiler's, so what it asks for follows from the arguments' types and never from their
numbers. It therefore runs once for each operation and set of types, and later calls repeat what the builder was asked.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder


@cache
def prepare_interpreter():
    interpreter_builder.create_dot = _dot
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)  # it never reports one
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
    interpreter._patch_attr = lambda owner, name, builtin, *_: setattr(owner, name, _replayed(builtin))

    # Triton would patch its language again for every launch and every call, and restore it after the launch.
    for function in (_dot, tl.standard.sum.fn):  # one reaches the language as triton.language, and one as its core
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()


def _dot(left, right, total, *_):
    """In float32, NumPy's order of summation would follow a row's place in its tile."""
    exact = np.matmul(left.data, right.data, dtype=np.float64) + total.data
    return TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)


def _by_name(function):
    """Cache a function of a Triton type, not all of which can be hashed."""
    known = {}
    return lambda kind: known[kind.name] if kind.name in known else known.setdefault(kind.name, function(kind))


def _replayed(builtin):
    """Wrap one of the language's operations, so that it is recorded once for each signature."""
    recordings = {}

    def call(*arguments, _semantic=None, **keywords):
        if _semantic and isinstance(_semantic.builder, _Recording):  # it is a part of another operation
            return builtin(*arguments, **keywords, _semantic=_semantic)
        signature, inputs = [*keywords], []
        for argument in (*arguments, *keywords.values()):
            if type(argument) is tl.tensor:
                signature.append(argument.type.name)
                inputs.append(argument.handle)
            else:
                signature.append((repr(argument),))
        if recording := recordings.get(key := tuple(signature)):
            return recording.replay(inputs)
        recording = _Recording(inputs)
        result = builtin(*arguments, **keywords, _semantic=TritonSemantic(recording))
        if recording.finish(result):
            recordings[key] = recording
        return result

    return call


class _Recording:
    """Stands in for the builder, and notes the calls that one operation makes of it."""

    def __init__(self, inputs):
        self._values = list(inputs)  # the inputs, and then the constants and each call's outcome as they come
        self._inputs, self._calls = len(inputs), []
        self._varying = set(range(len(inputs)))
        self._is_whole = len(set(map(id, inputs))) == len(inputs)  # x * x says nothing of x * y

    def __getattr__(self, name):
        method = getattr(interpreter_builder, name)
        if not callable(method):
            return method

        def record(*arguments):
            places = list(map(self._place, arguments))
            self._values.append(outcome := method(*arguments))
            makes_a_constant = name.startswith("get_") or name in ("create_splat", "create_make_range")
            if not makes_a_constant or self._varying.intersection(places):
                self._varying.add(len(self._values) - 1)
                self._calls.append((method, places, len(self._values) - 1))
            return outcome

        return record

    def _place(self, value):
        if type(value) is TensorHandle:
            for place, known in enumerate(self._values):
                if known is value:
                    return place
        self._is_whole &= not any(type(it) is TensorHandle for it in (value if type(value) is list else [value]))
        self._values.append(value)
        return len(self._values) - 1

    def finish(self, result):
        """Note the operation's result, and return whether it can be replayed."""
        if type(result) is not tl.tensor:
            return False
        self._result, self._fields = self._place(result.handle), vars(result) | {"handle": None}
        self._rest = [None if at in self._varying else it for at, it in enumerate(self._values)][self._inputs :]
        del self._values[:]
        return self._is_whole

    def replay(self, inputs):
        values = inputs + self._rest
        for method, places, outcome in self._calls:
            values[outcome] = method(*map(values.__getitem__, places))
        result = object.__new__(tl.tensor)
        result.__dict__ = self._fields | {"handle": values[self._result]}
        return result
