"""`Client.map`: a run whose input and output are in memory."""

import asyncio
import logging
import re
import threading
from collections.abc import Callable, Coroutine, Mapping
from math import inf
from pathlib import Path
from typing import Any, cast

from headrace.client.batching import Json
from headrace.client.bulk.batches import Batches, Send
from headrace.client.bulk.progress import Progress, Summary
from headrace.client.bulk.question import SAMPLING, Question
from headrace.client.bulk.run import Run
from headrace.client.calls import Call, Frame, MapOptions
from headrace.client.replies import HeadraceError
from headrace.tables import frames
from headrace.tables.cells import builtin, is_blank
from headrace.tables.errors import InputError, StateError
from headrace.tables.state import folder_in_cache, opened_in

log = logging.getLogger("headrace.client")

_FLAG = re.compile(r"--(template|system|choices|confidence|schema|task)\b")


def answer(send: Send, frame: Frame, template: str | None, options: MapOptions) -> Frame:
    try:
        return cast(Frame, _answer(Batches(send), frame, _question(template, options), options))
    except InputError as error:  # it speaks of the command's flags, which are the arguments here
        raise ValueError(_FLAG.sub(r"\1", str(error))) from None
    except StateError as error:
        raise HeadraceError(str(error)) from error


async def answer_async(
    send: Callable[[Call, float], Coroutine[Any, Any, Json]], frame: Frame, template: str | None, options: MapOptions
) -> Frame:
    """Run `answer` in a thread, with its calls on this event loop. If cancelled, it ends at its next call."""
    loop, cancelled = asyncio.get_running_loop(), threading.Event()

    def send_on_loop(call: Call, deadline: float) -> Json:
        if cancelled.is_set():
            raise asyncio.CancelledError
        return asyncio.run_coroutine_threadsafe(send(call, deadline), loop).result()

    thread = asyncio.ensure_future(asyncio.to_thread(answer, send_on_loop, frame, template, options))
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        cancelled.set()
        await asyncio.gather(thread, return_exceptions=True)  # it holds the lock that the next call will need
        raise


def _answer(batches: Batches, frame: Any, question: Question, options: MapOptions) -> Any:
    if question.is_custom:
        question.choose_card(batches.tasks(deadline=inf))
    rows = frames.wrapped(frame, question.wanted)
    if not rows.count:
        return rows.extended(question.form(), [])
    table = rows.table(only_wanted=question.template is not None)
    progress = Progress(table.count, quiet=not options.get("progress", True))
    if checkpoint := options.get("checkpoint"):
        folder = Path(checkpoint).expanduser() / ".headrace"  # a folder of its own, since it may be removed
    else:
        folder = folder_in_cache(question.settings(table, {"model": question.model}))
    with opened_in(folder) as state:
        run = Run(table, question, state, progress, lambda: batches)
        settings = question.settings(table, {"model": batches.model(question.model, deadline=inf)})
        is_repeat = state.fact("ended")
        run.update(settings)
        if is_repeat:
            run.retry()
        run.answer(settings)
        summary = Summary(table, run.form)
        answered = rows.extended(run.form, [run.form.cells(it) for _, it in summary.counting(run.outcomes())])
        if checkpoint:
            state.record(ended=True)
            state.tidy()
        elif run.is_finished:
            state.discard()
    for line in summary.details(*progress.computed):
        progress.say(line)
    if summary.failed:
        log.warning("%s; the column of errors has every cause:\n%s", summary.totals(), "\n".join(summary.failures()))
    return answered


def _question(template: str | None, options: MapOptions) -> Question:
    if unknown := options.keys() - MapOptions.__annotations__.keys():
        raise TypeError(f"map() takes no {min(unknown)!r}; its options are {', '.join(MapOptions.__annotations__)}")
    given: dict[str, Any] = {name: builtin(value) for name, value in options.items() if name != "schema"}
    question = Question(template, given.get("system"), confidence=bool(given.get("confidence")))
    question.task, question.model = given.get("task"), given.get("model")
    question.sampling = {name: given[name] for name in (*SAMPLING, "reasoning_effort") if given.get(name) is not None}
    if (choices := given.get("choices")) is not None:
        question.choices = _labels(choices)
    schema: Any = options.get("schema")
    if hasattr(schema, "model_json_schema"):
        question.schema, question.validate = schema.model_json_schema(), schema.model_validate_json
    elif isinstance(schema, Mapping):
        question.schema = builtin(schema)
    elif schema is not None:
        raise TypeError(f"schema is {schema!r}, but must be a Pydantic model, or a JSON Schema as a dict")
    question.check()
    return question


def _labels(choices: Any) -> list[str]:
    """Read the labels from a collection of text or numbers, or from an Enum."""
    values = [getattr(it, "value", it) for it in ([choices] if isinstance(choices, str) else choices)]
    labels = list(dict.fromkeys(map(str, values)))
    if len(labels) < 2 or any(map(is_blank, values)):
        raise ValueError(f"choices is {choices!r}, but must be a list of two or more labels, none of them empty or NaN")
    # A set's order changes with each process, and a later one has to find this run.
    return sorted(labels) if isinstance(choices, set | frozenset) else labels
