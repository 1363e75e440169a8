"""The steps of a run: read the input, resume earlier work, answer the rest, and write the output."""

import shutil
import signal
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

from headrace.tables import formats
from headrace.tables.errors import InputError, needs_extra
from headrace.tables.formats import writer_for
from headrace.tables.state import State, opened
from headrace.tables.table import Outcome, Results, Table
from headrace.vectors import FLOAT_BYTES
from headrace_cli.failure import Exit, Failure
from headrace_cli.run import resuming
from headrace_cli.run.batches import Batches, connected
from headrace_cli.run.bodies import RequestBuilder
from headrace_cli.run.embedding import EmbeddingBuilder
from headrace_cli.run.options import Options, parse
from headrace_cli.run.progress import Progress, Summary
from headrace_cli.run.runner import Builder, Cancelled, Runner
from headrace_cli.terminal import show

_UNANSWERED = Outcome(finish_reason="abort", error="its batch was cancelled; the same command carries on")


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    options = parse(parser, arguments, _add_stack_flags)
    writer_for(options.output)
    resuming.check_path(options)
    # SIGINT is set too, because a shell starts background jobs with it ignored.
    before = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        server = connected(options.url, options.api_key) if options.url else nullcontext()
        with server as remote, opened(options.output.resolve()) as state:
            try:
                _run(options, state, remote)
            except KeyboardInterrupt:
                raise Failure(_how_to_resume(options, state), Exit.INTERRUPTED) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Failure(f"{error}; once that is put right, the same command carries on") from error
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _add_stack_flags(parser: ArgumentParser) -> list[str]:
    with needs_extra("serve", "without --url, the run starts its own stack, which"):
        from headrace_cli.run import stack
    return stack.add_flags(parser)


def _run(options: Options, state: State, remote: Batches | None) -> None:
    table = _read(options, state)
    builder = (EmbeddingBuilder if options.embed else RequestBuilder)(table, options)
    progress = Progress(min(options.limit or table.count, table.count))
    whole = options.limit is None
    write = writer_for(options.output, progress.total, len(table.columns))
    for note in table.source.notes.values():
        progress.say(note)
    if table.like_excel and options.output.suffix.lower() == ".csv" and not options.excel:
        progress.say("The output will be plain UTF-8 with commas. To open it in Excel, give --excel or write .xlsx.")

    settings = resuming.settings_of(options, table, _model(options, remote))
    start_over = resuming.must_start_over(state, settings, table, options)
    if state.fact("complete") and not start_over:
        state.forget_rows()  # a crash may have interrupted this last time
        show(f"{options.output} is already complete. To compute it again, give --overwrite.")
        return
    if not options.overwrite:
        resuming.check_replaceable(options.output, state)
    if start_over:
        for part in state.parts():
            if remote and part.batch:
                remote.cancel(part.batch)
        state.forget_rows()
    state.record(settings=settings, whole=whole, ended=False, complete=False, answered=None)

    _answer(options, state, remote, table, builder, progress)

    summary = Summary(table, options)
    rows = enumerate(islice(table.rows(), progress.total))
    outcomes = summary.counting((row, state.outcome(index) or _UNANSWERED) for index, row in rows)
    dimensions = (state.answer_size() // FLOAT_BYTES or options.dimensions or 1) if options.embed else None
    results = Results(table, outcomes, for_excel=options.excel, dimensions=dimensions)
    resuming.publish(write, results, options, state)
    if whole and not summary.failed:
        state.record(ended=True, complete=True)
        state.forget_rows()
    else:
        state.record(ended=True, answered=resuming.answered_digest(state, table) if summary.failed else None)
        state.clear_stack()
    try:
        show(*summary.lines(results, *progress.computed))
    finally:  # the exit status must show failed rows even if stdout is closed
        if summary.failed:
            raise Failure(f"{summary.failed:,} of {summary.rows:,} rows failed; --retry-failed runs only those again")


def _read(options: Options, state: State) -> Table:
    """Copy the input and read the copy, so that it may be a pipe, or be edited or moved while the run goes on."""
    try:
        original = options.file.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {options.file}: {error.strerror}") from error
    with original, (path := state.scratch / "input").open("wb") as copy:
        shutil.copyfileobj(original, copy)
    return formats.read(options.source(path))


def _model(options: Options, remote: Batches | None) -> dict[str, Any]:
    """Return the settings that say which model answers."""
    if remote and options.embed:
        options.model = remote.model(options.model, "embedding")  # so that all rows get one model's vectors
        return {"model": options.model}
    if remote:
        return {"model": remote.model(options.model)}
    from headrace_cli.run import stack

    return stack.configure(options)


def _answer(
    options: Options, state: State, remote: Batches | None, table: Table, builder: Builder, progress: Progress
) -> None:
    done, failed = state.count(progress.total)
    if not state.parts() and done == progress.total and not (failed and options.retry_failed):
        return
    if done or state.parts():
        progress.say("Carrying on from where the last run ended.")
    with nullcontext(remote) if remote else _own_stack(state, progress) as batches:
        runner = Runner(batches, state, progress, groups=bool(options.embed))
        try:
            if options.retry_failed:
                if state.parts():
                    runner.follow()
                state.forget_failures(progress.total)
            runner.answer(table, builder)
        except Cancelled:
            progress.say("A batch was cancelled on the server. The output has the rows that were finished.")
        finally:
            progress.clear()


def _own_stack(state: State, progress: Progress) -> AbstractContextManager[Batches]:
    from headrace_cli.run import stack

    model = state.fact("settings")["model"]
    progress.say(f"Starting Headrace with {model}, which its first use downloads." if model else "Starting Headrace.")
    return stack.started(state.stack, progress)


def _how_to_resume(options: Options, state: State) -> str:
    batches = [part.batch for part in state.parts() if part.batch]
    if options.url and batches:
        return (
            "interrupted. The server goes on, and the same command collects its answers. "
            f"To stop it: headrace abort {' '.join(batches)}"
        )
    return "interrupted. The same command carries on from here."
