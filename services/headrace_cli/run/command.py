"""The course of a run: read the input, take up earlier work, answer the rest, write the output."""

import io
import shutil
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import httpx

from headrace import ApiError, HeadraceError
from headrace.tables import formats
from headrace.tables.errors import InputError
from headrace.tables.formats import writer_for
from headrace.tables.state import State, opened
from headrace.tables.table import PROMPT_COLUMNS, InputFile, Outcome, Results, Table
from headrace_cli.failure import Exit, Failure
from headrace_cli.run import output, resuming
from headrace_cli.run.answering import Answering, Cancelled, Server
from headrace_cli.run.batches import connected
from headrace_cli.run.bodies import Bodies
from headrace_cli.run.options import Options, parse
from headrace_cli.run.progress import Progress
from headrace_cli.run.summary import Summary

_UNANSWERED = Outcome(finish_reason="abort", error="its batch was cancelled; the same command carries on")


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    options = parse(parser, arguments)
    writer_for(options.output)
    output.check_path(options)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the summary quotes rows, whatever the terminal can show
    # SIGINT too, which a shell makes its background jobs ignore.
    before = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with opened(options.output.resolve()) as state:
            try:
                _run(options, state)
            except KeyboardInterrupt:
                raise Failure(_parting(options, state), Exit.INTERRUPTED) from None
    except HeadraceError as error:
        needs_key = isinstance(error, ApiError) and error.status in (401, 403)
        raise Failure(f"{error}{' (here: --api-key or HEADRACE_API_KEY)' * needs_key}") from error
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Failure(f"{error}; once that is put right, the same command carries on") from error
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _run(options: Options, state: State) -> None:
    table = _read(options, state)
    bodies = Bodies(table, options)
    progress = Progress(min(options.limit or table.count, table.count))
    whole = options.limit is None
    write = writer_for(options.output, progress.total, len(table.columns))
    for note in table.source.notes.values():
        progress.say(note)
    if table.like_excel and options.output.suffix.lower() == ".csv" and not options.excel:
        progress.say("The output will be plain UTF-8 with commas. To open it in Excel, give --excel or write .xlsx.")

    settings = resuming.settings_of(options, table, _model(options))
    start_over = resuming.must_start_over(state, settings, table, options)
    if state.fact("complete") and not start_over:
        state.forget_rows()  # which a crash may have cut short
        print(f"{options.output} is already complete. To compute it again, give --overwrite.")
        return
    if not options.overwrite:
        output.check_replaceable(options.output, state)
    if start_over:
        _abandon(options, state)
    state.record(settings=settings, whole=whole, ended=False, complete=False, answered=None)

    _answer(options, state, table, bodies, progress)

    summary = Summary(table, options)
    rows = enumerate(islice(table.rows(), progress.total))
    outcomes = summary.counting((row, state.outcome(index) or _UNANSWERED) for index, row in rows)
    results = Results(table, outcomes, for_excel=options.excel)
    output.publish(write, results, options, state)
    if whole and not summary.failed:
        state.record(ended=True, complete=True)
        state.forget_rows()
    else:
        state.record(ended=True, answered=resuming.answered_digest(state, table) if summary.failed else None)
        state.clear_stack()
    report = "\n".join(summary.lines(results, *progress.computed))
    try:
        print(report, flush=True)
    finally:  # also where nobody reads the report
        if summary.failed:
            raise Failure(f"{summary.failed:,} of {summary.rows:,} rows failed; --retry-failed runs only those again")


def _read(options: Options, state: State) -> Table:
    """From a copy, so that the input may be a pipe, and may be edited or moved while the run goes on."""
    wanted = options.wanted or PROMPT_COLUMNS
    try:
        original = options.file.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {options.file}: {error.strerror}") from error
    with original, (path := state.scratch / "input").open("wb") as copy:
        shutil.copyfileobj(original, copy)
    source = InputFile(path, str(options.file), wanted, options.encoding, options.sheet, not options.no_header)
    return formats.read(source)


def _model(options: Options) -> dict[str, Any]:
    if not options.url:
        from headrace_cli.run import stack

        return stack.configure(options)
    with connected(options.url, options.api_key) as batches:
        return {"model": batches.model(options.model)}


def _abandon(options: Options, state: State) -> None:
    if options.url:
        with connected(options.url, options.api_key) as batches:
            for part in state.parts():
                if part.batch:
                    batches.cancel(part.batch)
    state.forget_rows()


def _answer(options: Options, state: State, table: Table, bodies: Bodies, progress: Progress) -> None:
    done, failed = state.count(progress.total)
    if not state.parts() and done == progress.total and not (failed and options.retry_failed):
        return
    if done or state.parts():
        progress.say("Carrying on from where the last run ended.")
    with _server(options, state, progress) as server:
        answering = Answering(server, state, progress)
        try:
            if options.retry_failed:
                if state.parts():
                    answering.follow()
                state.forget_failures(progress.total)
            answering.answer(table, bodies)
        except Cancelled:
            progress.say("A batch was cancelled on the server. The output has the rows that were finished.")
        finally:
            progress.clear()


@contextmanager
def _server(options: Options, state: State, progress: Progress) -> Iterator[Server]:
    if options.url:
        with connected(options.url, options.api_key) as batches:
            urls = (httpx.URL(url.strip()).copy_with(username=None, password=None) for url in options.url.split(","))
            yield Server(batches, ",".join(map(str, urls)))
    else:
        from headrace_cli.run import stack

        model = state.fact("settings")["model"]
        progress.say(
            f"Starting Headrace with {model}, which its first use downloads." if model else "Starting Headrace."
        )
        with stack.started(state.stack, progress) as server:
            yield server


def _parting(options: Options, state: State) -> str:
    batches = [part.batch for part in state.parts() if part.batch]
    if options.url and batches:
        return (
            "interrupted. The server goes on, and the same command collects its answers. "
            f"To stop it: headrace abort {' '.join(batches)}"
        )
    return "interrupted. The same command carries on from here."
