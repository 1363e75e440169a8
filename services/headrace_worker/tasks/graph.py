"""Shortest paths, solved exactly and with no model."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from headrace.messages import Choice, Job, Result
from headrace.routing.graphs import NotUnderstood, read_graph
from headrace_worker.tasks.context import TaskError
from headrace_worker.tasks.graph_answer import answer
from headrace_worker.tasks.paths import TooMuchWork

T = TypeVar("T")

# Up to these sizes the work takes a few milliseconds. Beyond them it must not hold up the heartbeat.
_SMALL_TEXT = 5_000  # characters
_SMALL_SEARCH = 500  # edges times paths
_THREAD = ThreadPoolExecutor(1, "graph")  # more would only take the GIL from the event loop


async def run(job: Job) -> Result:
    try:
        problem = await _do(lambda: read_graph(job.text), len(job.text) <= _SMALL_TEXT)
        text = await _do(lambda: answer(problem), len(problem.edges) * problem.count <= _SMALL_SEARCH)
    except (NotUnderstood, TooMuchWork) as error:
        raise TaskError(str(error)) from error
    return Result([Choice(index=job.first_choice, task="graph", text=text, finish="stop")])


async def _do(work: Callable[[], T], small: bool) -> T:
    return work() if small else await asyncio.get_running_loop().run_in_executor(_THREAD, work)
