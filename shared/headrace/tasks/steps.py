"""Runs a step until it succeeds or its tries are used up."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from headrace.call_record import CallRecord
from headrace.event_loop import on_thread
from headrace.tasks.errors import TaskError, printable
from headrace.tasks.values import adapter_of, annotation_of, reason_of, to_stored

_LONGEST_PAUSE_SECONDS = 60


def result_type(function: Callable[..., Any], name: str) -> Any:
    """What a step is annotated to return. Raises TaskError, before the step has had any effect, if that is not JSON."""
    try:
        adapter_of(kind := annotation_of(function, "return"))
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise TaskError(f"the step {name} must return a pydantic or JSON type that its module has: {cause}") from None
    return kind


async def run_step(
    step: CallRecord, work: Callable[[], Any], returns: Any, retries: int, timeout: float, pause: float
) -> CallRecord:
    """Return the step with its value, or with why it failed. The pause doubles after each try."""
    for tries in count(1):
        try:
            async with asyncio.timeout(timeout) as limit:
                # Only calling it shows whether it blocks or returns something to await.
                result = work() if inspect.iscoroutinefunction(work) else await on_thread(partial(_call, work))
                result = await result if inspect.isawaitable(result) else result
            break
        except TaskError as error:
            return _failed(step, str(error))
        except Exception as error:
            if tries > retries:
                cause = f"it took more than {timeout:g} s" if limit.expired() else f"{type(error).__name__}: {error}"
                return _failed(step, f"the step {step.name} failed on try {tries} of {tries}: {cause}")
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    try:
        return replace(step, value=to_stored(result, returns))
    except ValueError as error:
        return _failed(step, f"the result of the step {step.name} cannot be stored: {reason_of(error)}")


def _call(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except StopIteration as error:  # a future cannot hold this one, so the try would last until its time limit
        raise RuntimeError("it raised StopIteration") from error


def _failed(step: CallRecord, message: str) -> CallRecord:
    return replace(step, error=printable(message))
