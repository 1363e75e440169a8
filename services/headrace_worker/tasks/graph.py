"""Shortest paths, solved exactly with no model, and worded as a sentence, as JSON or as a call."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import MAX_PREC, Context, Decimal
from typing import NamedTuple, TypeVar

from headrace.messages import Choice, Job, Result
from headrace.routing.graphs import MAX_PATHS, GraphProblem, NotUnderstood, read_graph
from headrace.tasks.errors import TaskError
from headrace_worker.tasks.paths import NegativeCycle, Solution, TooMuchWork, solve

T = TypeVar("T")

# Up to these sizes the work takes a few milliseconds. Beyond them it must not hold up the heartbeat.
_SMALL_TEXT = 5_000  # characters
_SMALL_SEARCH = 500  # edges times paths
_THREAD = ThreadPoolExecutor(1, "graph")  # more would only take the GIL from the event loop


class Answer(NamedTuple):
    text: str
    note: str = ""  # the caveats that JSON or a call has no room for; a sentence ends in its own


async def run(job: Job) -> Result:
    try:
        problem = await _do(lambda: read_graph(job.text), len(job.text) <= _SMALL_TEXT)
        text, note = await _do(lambda: answer(problem), _is_small(problem))
    except (NotUnderstood, TooMuchWork) as error:
        raise TaskError(str(error)) from error
    details: dict[str, object] = {"set_aside": list(problem.set_aside)} if problem.set_aside else {}
    if note:
        details["note"] = note
    return Result([Choice(index=job.first_choice, task="graph", text=text, finish="stop", details=details)])


def _is_small(problem: GraphProblem) -> bool:
    """Whether the search is sure to be brief. With a condition or a negative weight, even a small one can be long."""
    is_plain = not problem.via and problem.max_hops is None and problem.goal != "all_shortest"
    return is_plain and len(problem.edges) * problem.count <= _SMALL_SEARCH and all(e[2] >= 0 for e in problem.edges)


async def _do(work: Callable[[], T], small: bool) -> T:
    return work() if small else await asyncio.get_running_loop().run_in_executor(_THREAD, work)


def _between(problem: GraphProblem) -> str:
    source, target = (f"node {end}" if isinstance(end, int) else end for end in (problem.source, problem.target))
    return f"from {source} to {target}"


def _columns(solutions: list[Solution]) -> tuple[str, str]:
    # Weights are written as text, because a float would round them.
    paths = json.dumps([path for path, _ in solutions], ensure_ascii=False)
    return paths, f"[{', '.join(weight for _, weight in solutions)}]"


def _call(solutions: list[Solution], remark: str) -> str:
    paths, weights = _columns(solutions)
    return f"{remark}\nsubmit_paths(paths={paths}, weights={weights})".lstrip()


def _json(problem: GraphProblem, solutions: list[Solution], fields: dict[str, object]) -> str:
    *outer, path_key, weight_key = problem.json_keys
    more = f", {json.dumps(fields, ensure_ascii=False)[1:-1]}" if fields else ""
    if path_key.endswith("s"):
        paths, weights = _columns(solutions)
        return f'{{"{path_key}": {paths}, "{weight_key}": {weights}{more}}}'
    records = [f'"{path_key}": {json.dumps(path, ensure_ascii=False)}, "{weight_key}": {w}' for path, w in solutions]
    listed = f"[{', '.join(f'{{{record}}}' for record in records)}]"
    if outer:
        return f'{{"{outer[0]}": {listed}{more}}}'
    if not records:
        return f'{{"{path_key}": null, "{weight_key}": null{more}}}'
    return f"{{{records[0]}{more}}}" if problem.count == 1 and problem.goal != "all_shortest" else listed


def _conditions(problem: GraphProblem) -> str:
    """Restate the conditions, so that the reader of an answer can see which were understood."""
    avoided = sorted(map(str, problem.avoid)) + sorted(f"the edge from {a} to {b}" for a, b in problem.avoid_edges)
    parts = [f"avoiding {' and '.join(avoided)}"] if avoided else []
    if problem.via:
        parts.append(f"via {' and '.join(sorted(map(str, problem.via)))}")
    if problem.max_hops is not None:
        parts.append(f"in at most {problem.max_hops} hop{'s' * (problem.max_hops != 1)}")
    return f" ({', '.join(parts)})" if parts else ""


def _sentence(problem: GraphProblem, solutions: list[Solution]) -> str:
    measure = "a total weight" if problem.weighted else "a length"
    lines = [f"{' -> '.join(map(str, path))} with {measure} of {weight}" for path, weight in solutions]
    between = _between(problem) + _conditions(problem)
    if not lines:
        return f"{'No, there' if problem.goal == 'exists' else 'There'} is no path {between}."
    if problem.goal == "exists":
        return f"Yes, there is a path {between}: {' -> '.join(map(str, solutions[0][0]))}."
    if len(lines) == 1:
        return f"The {'shortest' if problem.count == 1 else 'only'} path {between} is {lines[0]}."
    which = f"only {len(lines)}" if len(lines) < problem.count else f"{len(lines)} shortest"
    return f"The {which} paths {between} are:" + "".join(f"\n{n}. {line}" for n, line in enumerate(lines, 1))


def _outcome(problem: GraphProblem) -> list[Solution] | None:
    """The solutions to a variant of the problem, or None where it has none that can be given."""
    try:
        return solve(problem)
    except (TooMuchWork, NegativeCycle):
        return None


def _caveats(problem: GraphProblem, solutions: list[Solution] | None) -> str:
    """Say where another reading of the prompt has another answer."""
    text = ""
    if problem.direction_assumed and _outcome(replace(problem, directed=not problem.directed)) != solutions:
        taken = "one-way" if problem.directed else "two-way"
        text += f"\nThe prompt does not say whether the graph is directed; this takes its edges as {taken}."
    if len(problem.via) == 1 and problem.max_hops is None and solutions is not None:
        [stop], direct = problem.via, replace(problem, via=frozenset(), count=1, goal="shortest")
        there, onward = _outcome(replace(direct, target=stop)), _outcome(replace(direct, source=stop))
        if there and onward:
            total = Context(prec=MAX_PREC).add(Decimal(there[0][1]), Decimal(onward[0][1]))
            if not solutions or (problem.goal != "exists" and total < Decimal(solutions[0][1])):
                walk = " -> ".join(map(str, there[0][0] + onward[0][0][1:]))
                text += f"\nA path visits no node twice. If a route may, the best is {walk}, which comes to {total:f}."
    return text


def answer(problem: GraphProblem) -> Answer:
    """Solve the problem, and word it in the form that the prompt asked for. Raises TooMuchWork past the bounds."""
    fields: dict[str, object] = {}
    remark = ""
    try:
        solutions = solve(problem)
    except NegativeCycle as error:
        caveats = _caveats(problem, None)
        remark = f"No route {_between(problem)} is the shortest, because the negative cycle {error} lies on the way."
        if problem.form == "sentence":
            return Answer(remark + caveats)
        solutions, fields = [], {"message": "negative cycle", "cycle": error.cycle}
    else:
        caveats = _caveats(problem, solutions)
    if len(solutions) > MAX_PATHS:
        remark = f"More than {MAX_PATHS} paths are equally short, and these are the first."
        fields = {"message": f"more than {MAX_PATHS} paths"}
    elif not solutions and not remark:
        remark, fields = f"There is no path {_between(problem)}.", {"message": "no path"}
    shown = solutions[:MAX_PATHS]
    if problem.form == "call":
        return Answer(_call(shown, remark), caveats.strip())
    if problem.form == "json":
        fields |= {"exists": bool(shown)} if problem.goal == "exists" else {}
        return Answer(_json(problem, shown, fields), caveats.strip())
    return Answer(_sentence(problem, shown) + (f"\n{remark}" if shown and remark else "") + caveats)
