"""The decorator that makes a task of an async function."""

import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from headrace.registry import CUSTOM, TASK_NAME, TASKS
from headrace.tasks.context import Context
from headrace.tasks.values import annotation_of

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class Definition(Generic[In, Out]):
    """A custom task. Another task can call it like the function that it wraps."""

    name: str
    version: int
    function: Callable[[In, Context], Awaitable[Out]]

    def __call__(self, input: In, context: Context) -> Awaitable[Out]:
        return self.function(input, context)

    @property
    def input_type(self) -> Any:
        return annotation_of(self.function, next(iter(inspect.signature(self.function).parameters)))

    @property
    def output_type(self) -> Any:
        return annotation_of(self.function, "return")


def task(name: str, version: int = 1) -> Callable[[Callable[[In, Context], Awaitable[Out]]], Definition[In, Out]]:
    """Make a durable task of an `async def function(input, context)`.

    Its annotations, which may be pydantic models or plain JSON types, become the schemas of its input and output.
    Raise `version` whenever the function would make other calls for the same input.
    """
    if not isinstance(name, str) or not re.fullmatch(TASK_NAME, name):
        rule = 'a letter and up to 63 more letters, digits and _.-, as in @headrace.task("summarise")'
        raise ValueError(f"a task's name is {name!r}, but must be {rule}")
    if name in TASKS or name == CUSTOM:
        raise ValueError(f"the task name {name!r} is Headrace's own; choose another")
    if type(version) is not int or not 0 < version < 2**31:
        raise ValueError(f"the version of the task {name} is {version!r}, but must be a whole number from 1")

    def define(function: Callable[[In, Context], Awaitable[Out]]) -> Definition[In, Out]:
        if not inspect.iscoroutinefunction(function) or len(inspect.signature(function).parameters) != 2:
            raise TypeError(f"the task {name} must be an `async def` with two parameters: its input and its context")
        return Definition(name, version, function)

    return define
