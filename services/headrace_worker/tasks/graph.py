"""Shortest paths, solved exactly with no model, and worded as a sentence, as JSON or as a call."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from headrace.messages import Choice, Job, Result
from headrace.routing.graphs import GraphProblem, NotUnderstood, read_graph
from headrace.tasks.errors import TaskError
from headrace_worker.tasks.paths import Solution, TooMuchWork, solve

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


def _between(problem: GraphProblem) -> str:
    source, target = (f"node {end}" if isinstance(end, int) else end for end in (problem.source, problem.target))
    return f"from {source} to {target}"


def _columns(solutions: list[Solution]) -> tuple[str, str]:
    # Weights are written as text, because a float would round them.
    paths = json.dumps([path for path, _ in solutions], ensure_ascii=False)
    return paths, f"[{', '.join(weight for _, weight in solutions)}]"


def _call(problem: GraphProblem, solutions: list[Solution]) -> str:
    paths, weights = _columns(solutions)
    call = f"submit_paths(paths={paths}, weights={weights})"
    return call if solutions else f"There is no path {_between(problem)}.\n{call}"


def _json(problem: GraphProblem, solutions: list[Solution]) -> str:
    *outer, path_key, weight_key = problem.json_keys
    note = "" if solutions else ', "message": "no path"'
    if path_key.endswith("s"):
        paths, weights = _columns(solutions)
        return f'{{"{path_key}": {paths}, "{weight_key}": {weights}{note}}}'
    records = [
        f'{{"{path_key}": {json.dumps(path, ensure_ascii=False)}, "{weight_key}": {weight}}}'
        for path, weight in solutions
    ]
    if outer:
        return f'{{"{outer[0]}": [{", ".join(records)}]{note}}}'
    if not records:
        return f'{{"{path_key}": null, "{weight_key}": null{note}}}'
    return records[0] if problem.count == 1 else f"[{', '.join(records)}]"


def _sentence(problem: GraphProblem, solutions: list[Solution]) -> str:
    measure = "a total weight" if problem.weighted else "a length"
    lines = [f"{' -> '.join(map(str, path))} with {measure} of {weight}" for path, weight in solutions]
    between = _between(problem)
    if not lines:
        text = f"There is no path {between}."
    elif len(lines) == 1:
        text = f"The {'shortest' if problem.count == 1 else 'only'} path {between} is {lines[0]}."
    else:
        which = f"{len(lines)} shortest" if len(lines) == problem.count else f"only {len(lines)}"
        text = f"The {which} paths {between} are:" + "".join(f"\n{n}. {line}" for n, line in enumerate(lines, 1))
    if problem.direction_assumed and _direction_matters(problem, solutions):
        taken = "one-way" if problem.directed else "two-way"
        text += f"\nThe prompt does not say whether the graph is directed; this takes its edges as {taken}."
    return text


def _direction_matters(problem: GraphProblem, solutions: list[Solution]) -> bool:
    try:
        return solve(replace(problem, directed=not problem.directed)) != solutions
    except TooMuchWork:  # it may matter, and the problem as it was read has its answer all the same
        return True


def answer(problem: GraphProblem) -> str:
    """The solution, in the form that the prompt asked for. Raises TooMuchWork past the bounds."""
    return {"call": _call, "json": _json, "sentence": _sentence}[problem.form](problem, solve(problem))
