"""Runs a custom task's function from its journal, with its input and output checked."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from headrace.call_record import CallRecord
from headrace.tasks.context import Context
from headrace.tasks.definition import Definition
from headrace.tasks.errors import TaskError
from headrace.tasks.replay import Backend, Replay
from headrace.tasks.values import adapter_of, checked_to_json, from_json, reason_of


class Output(NamedTuple):
    value: Any  # of the task's output type
    json: str


async def execute(
    task: Definition[Any, Any], input: str, job: str, records: Iterable[CallRecord], backend: Backend
) -> Output:
    """Run the task on an `input` that is JSON. Nothing else may run on this event loop."""
    try:
        given = from_json(input, task.input_type)
    except ValueError as error:
        raise TaskError(f"the input does not fit the {task.name} task: {reason_of(error)}") from None
    replay = Replay(task.name, job, records, backend)

    async def function() -> Any:
        try:
            return await task(given, Context(replay))
        except ExceptionGroup as group:  # from a TaskGroup, whose own message names no cause
            error: Exception = group
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise error from None

    output = await replay.run(function())
    try:
        value = adapter_of(task.output_type).validate_python(output)
        return Output(value, checked_to_json(value, task.output_type))
    except ValueError as error:
        raise TaskError(f"the output of the {task.name} task does not fit its type: {reason_of(error)}") from None
