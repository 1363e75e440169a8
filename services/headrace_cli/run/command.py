"""The steps of a run: read the input, resume earlier work, answer the rest, and write the output."""

import shutil
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from headrace.client.bulk.batches import Batches
from headrace.client.bulk.progress import Progress, Summary
from headrace.client.bulk.run import Run
from headrace.observability.diagnosis.findings import counted
from headrace.tables import formats
from headrace.tables.errors import InputError, needs_extra
from headrace.tables.formats import writer_for
from headrace.tables.state import State, folder_in_cache, opened, opened_in
from headrace.tables.table import Results, Table
from headrace.terminal import show
from headrace_cli.failure import Exit, Failure
from headrace_cli.run import resuming
from headrace_cli.run.options import Options, parse
from headrace_cli.run.server import connected


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    options = parse(parser, arguments, _add_stack_flags)
    if not options.to_stdout:
        writer_for(options.output)
        resuming.check_path(options)
    # SIGINT is set too, because a shell starts background jobs with it ignored.
    before = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with ExitStack() as resources:
            remote = resources.enter_context(connected(options.url, options.api_key)) if options.url else None
            if options.is_custom:
                options.choose_card(_custom_tasks(options, remote))
            if options.to_stdout:  # there is no output to keep the progress beside, so the run's own content names it
                table = _read(options, Path(resources.enter_context(TemporaryDirectory())))
                folder = folder_in_cache([options.limit, options.settings(table, {"model": options.model})])
                state = resources.enter_context(opened_in(folder))
            else:
                state = resources.enter_context(opened(options.output.resolve()))
                table = _read(options, state.scratch)
            try:
                command = _Command(options, table, state, remote)
                (command.to_stdout if options.to_stdout else command.to_file)()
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


class _Command:
    """Answers a table, and writes it to a file or to standard output."""

    def __init__(self, options: Options, table: Table, state: State, remote: Batches | None) -> None:
        self._options, self._table, self._state, self._remote = options, table, state, remote
        self._progress = progress = Progress(min(options.limit or table.count, table.count))
        self._own_stack = ExitStack()
        self._run = Run(table, options, state, progress, self._connect)
        self._summary = Summary(table, self._run.form, preview=bool(options.limit) and not options.to_stdout)
        for note in table.source.notes.values():
            progress.say(note)
        if table.like_excel and options.output.suffix.lower() == ".csv" and not options.excel:
            progress.say("The output will be UTF-8 with commas. To open it in Excel, give --excel or write .xlsx.")
        self._settings = options.settings(table, _model(options, remote))

    def to_file(self) -> None:
        options, table, state, settings = self._options, self._table, self._state, self._settings
        write = writer_for(options.output, self._progress.total, len(table.columns) + len(self._run.form.columns))
        updates = resuming.updates(state, options)
        start_over = not updates and resuming.must_start_over(state, settings, table, options)
        more_tokens = not updates and resuming.raises_max_tokens(state, settings, options)
        if state.fact("complete") and not (updates or start_over or (more_tokens and state.has_answers())):
            state.tidy()  # a crash may have interrupted this last time
            show(f"{options.output} is already complete. To compute it again, give --overwrite.")
            return
        if not options.overwrite:
            resuming.check_replaceable(options.output, state)
        with self._own_stack:
            if updates:
                self._run.update(settings)
            elif start_over:
                self._start_over()
            if options.retry_failed:
                self._run.retry(cut_too=more_tokens)
            state.record(settings=settings, whole=not options.limit, ended=False, complete=False, answered=None)
            self._run.answer(settings)

        resuming.publish(write, results := self._results(), options, state)
        failed = self._summary.failed
        answered = resuming.answered_digest(state, table) if failed else None
        state.record(ended=True, complete=not (options.limit or failed), answered=answered)
        state.tidy()
        self._report(results, sys.stdout)

    def to_stdout(self) -> None:
        usual = {"": "jsonl", "\t": "tsv"}.get(self._table.delimiter, "csv")
        draft = self._state.scratch / f"output.{self._options.format or usual}"
        with self._own_stack:
            self._run.update(self._settings)
            self._run.answer(self._settings)
        writer_for(draft)(results := self._results(), draft)
        with draft.open("rb") as output, suppress(BrokenPipeError):  # a reader such as `head` has had enough
            shutil.copyfileobj(output, sys.stdout.buffer)
            sys.stdout.flush()
        if self._run.is_finished:
            self._state.discard()
        self._report(results, sys.stderr)

    def _connect(self) -> Batches:
        if self._remote:
            return self._remote
        from headrace_cli.run import stack

        model = self._settings["model"]
        self._progress.say("Starting Headrace" + f" with {model}, which its first use downloads" * bool(model) + ".")
        return self._own_stack.enter_context(stack.started(self._state.stack, self._progress))

    def _start_over(self) -> None:
        for part in self._state.parts():
            if self._remote and part.batch:
                self._remote.cancel(part.batch)
        self._state.forget_rows()

    def _results(self) -> Results:
        outcomes = self._summary.counting(self._run.outcomes())
        return Results(self._table, outcomes, for_excel=self._options.excel, form=self._run.form)

    def _report(self, results: Results, file: TextIO) -> None:
        summary, count = self._summary, self._table.count
        where = "standard output" if self._options.to_stdout else self._options.output
        lines = [f"Wrote {counted(summary.rows, 'row')} to {where}: {summary.totals()}.", *summary.labels()]
        lines += [*summary.failures(), *summary.details(*self._progress.computed), *results.notes.values()]
        if summary.cut:
            how = "" if self._options.to_stdout else "--retry-failed with "
            lines.append(f"{counted(summary.cut, 'row')} ran out of tokens; give {how}a higher --max-tokens.")
        if summary.rows < count:
            lines.append(f"This is a preview. Without --limit, all {count:,} rows are answered.")
        try:
            show(*summary.preview(), *lines, file=file)
        finally:  # the exit status must show failed rows even if stdout is closed
            if summary.failed:
                remedy = "" if self._options.to_stdout else "; --retry-failed runs only those again"
                raise Failure(f"{summary.failed:,} of {summary.rows:,} rows failed{remedy}")


def _read(options: Options, scratch: Path) -> Table:
    """Copy the input and read the copy, so that it may be a pipe, or be edited or moved while the run goes on."""
    try:
        original = options.file.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {options.file}: {error.strerror}") from error
    with original, (path := scratch / "input").open("wb") as copy:
        shutil.copyfileobj(original, copy)
    return formats.read(options.source(formats.unpacked(path, str(options.file))))


def _custom_tasks(options: Options, remote: Batches | None) -> list[dict[str, Any]]:
    if remote:
        return [*map(dict, remote.tasks())]
    from headrace_cli.run import stack

    return stack.custom_tasks(options)


def _model(options: Options, remote: Batches | None) -> dict[str, Any]:
    """Return the settings that say which model answers."""
    if remote and options.embed:
        options.model = remote.model(options.model, "embedding")  # so that all rows get one model's vectors
        return {"model": options.model}
    if remote:
        return {"model": remote.model(options.model)}
    from headrace_cli.run import stack

    return stack.configure(options)


def _how_to_resume(options: Options, state: State) -> str:
    batches = [part.batch for part in state.parts() if part.batch]
    if options.url and batches:
        return (
            "interrupted. The server goes on, and the same command collects its answers. "
            f"To stop it: headrace abort {' '.join(batches)}"
        )
    return "interrupted. The same command carries on from here."
