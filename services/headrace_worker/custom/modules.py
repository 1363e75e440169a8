"""Imports users' modules, and finds the tasks in them."""

import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from headrace.messages import TaskCard
from headrace.registry import ENTRY_POINTS
from headrace.tasks.definition import Definition
from headrace.tasks.values import adapter_of

Tasks = dict[str, Definition[Any, Any]]


class CannotLoad(Exception):
    """Users' modules cannot be used. The message says why."""


def load_tasks(modules: Iterable[str]) -> Tasks:
    """Find the tasks of these modules and files, and of the installed packages' entry points."""
    tasks: Tasks = {}
    for source in [*modules, *(point.value for point in entry_points(group=ENTRY_POINTS))]:
        try:
            found = list(_tasks_in(source))
        except (Exception, SystemExit) as error:
            raise CannotLoad(f"cannot import {source}: {type(error).__name__}: {error}") from error
        if not found:
            raise CannotLoad(f"{source} has no task; define one with @headrace.task, or import it there")
        for task in found:
            if tasks.setdefault(task.name, task) is not task:
                raise CannotLoad(f"two tasks are named {task.name}, one of them in {source}; give each its own name")
    return tasks


def _tasks_in(source: str) -> Iterator[Definition[Any, Any]]:
    """`source` is "file.py", "package.module" or "package.module:task"."""
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve(strict=True)
        if path.stem in sys.modules and getattr(sys.modules[path.stem], "__file__", None) != str(path):
            raise ImportError(f"another module is named {path.stem}; rename the file")
        sys.path.insert(0, str(path.parent))
        source = path.stem
    name, _, only = source.partition(":")
    module = importlib.import_module(name)
    return (it for it in ([getattr(module, only)] if only else vars(module).values()) if isinstance(it, Definition))


def card_of(task: Definition[Any, Any]) -> TaskCard:
    try:
        return TaskCard(
            name=task.name,
            version=task.version,
            description=inspect.getdoc(task.function) or "",
            input_schema=adapter_of(task.input_type).json_schema(),
            output_schema=adapter_of(task.output_type).json_schema(mode="serialization"),
        )
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise CannotLoad(f"the input and output of the task {task.name} must be pydantic or JSON: {cause}") from error
