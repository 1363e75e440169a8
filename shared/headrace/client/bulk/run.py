"""A run over one table: finds the rows that need computing, has them computed, and gives every row's outcome."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice

from headrace.client.batching import Json
from headrace.client.bulk.batches import Batches
from headrace.client.bulk.bodies import RequestBuilder
from headrace.client.bulk.embedding import EMBEDDINGS, EmbeddingBuilder, Line
from headrace.client.bulk.inputs import InputBuilder
from headrace.client.bulk.progress import Progress
from headrace.client.bulk.question import Question, Settings, changes, is_same_model
from headrace.client.bulk.runner import Cancelled, Runner
from headrace.client.bulk.template import RowError
from headrace.observability.diagnosis.findings import counted
from headrace.tables.forms import Vectors
from headrace.tables.state import State
from headrace.tables.table import Outcome, Row, Table
from headrace.vectors import FLOAT_BYTES

_UNANSWERED = Outcome(finish_reason="abort", error="its batch was cancelled; run it again to carry on")
_PLANNED_AT_ONCE = 10_000


class Run:
    def __init__(
        self, table: Table, question: Question, state: State, progress: Progress, connect: Callable[[], Batches]
    ) -> None:
        """Raises InputError if the question does not suit the table. `connect` is called only if a server is needed."""
        self._table, self._state, self._progress, self._connect = table, state, progress, connect
        builder = EmbeddingBuilder if question.embed else InputBuilder if question.card else RequestBuilder
        self._builder = builder(table, question)
        self.form = question.form()

    @cached_property
    def _batches(self) -> Batches:
        return self._connect()

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._batches, self._state, self._progress, self.form)

    @property
    def is_finished(self) -> bool:
        """Whether every row has an outcome. After a cancelled batch some have none, and the same run can carry on."""
        total = self._progress.total
        return not self._state.parts() and self._state.count(total)[0] == total

    def update(self, settings: Settings) -> None:
        """Set the stored run's answers aside for rows with the same requests, unless it is this run, unfinished."""
        state, before = self._state, self._state.fact("settings")
        if before is None or not (changes(before, settings) or state.fact("ended")):
            return
        if state.parts():
            asked = {name: before.get(name) for name in ("choices", "confidence", "schema", "embed")}
            is_same_form = asked.keys().isdisjoint(changes(before, settings))
            form = self.form if is_same_form else Question(**asked).form()
            Runner(self._batches, state, self._progress, form).withdraw()
        if is_same_model(before, settings):
            state.set_aside()
        else:
            state.forget_answers()

    def retry(self, cut_too: bool = False) -> None:
        """Forget the failures, and with `cut_too` all answers that ran out of tokens, so that they run again."""
        if self._state.parts():
            with suppress(Cancelled):
                self._runner.follow()
        self._state.forget_failures(self._progress.total, cut_too)

    def answer(self, settings: Settings) -> None:
        """Get an outcome for every row, unless someone cancels a batch."""
        state, progress = self._state, self._progress
        if state.parts() or 0 < state.count(progress.total)[0] < progress.total:
            progress.say("Carrying on from where the last run ended.")
        state.record(settings=settings, ended=False)
        self._plan(settings)
        if reused := state.reuse():
            progress.say(f"Unchanged since the last run: {counted(reused, 'row')}.")
        state.share()
        if self.is_finished:
            return
        if copies := state.count_copies(progress.total):
            progress.say(f"Equal prompts are computed once, which saves {counted(copies, 'row')}.")
        try:
            self._runner.answer(self._lines)
        except Cancelled:
            state.share()
            progress.say("A batch was cancelled on the server. The output has the rows that were finished.")
        finally:
            progress.clear()

    def outcomes(self) -> Iterator[tuple[Row, Outcome]]:
        if isinstance(self.form, Vectors):
            self.form.dimensions = self._state.answer_size() // FLOAT_BYTES or self.form.dimensions
        return ((row, self._state.outcome(index) or _UNANSWERED) for index, row in self._rows())

    def _rows(self) -> Iterator[tuple[int, Row]]:
        return enumerate(islice(self._table.rows(), self._progress.total))

    def _plan(self, settings: Settings) -> None:
        """Store a digest of each row's request, by which equal requests find one another. A row with none fails."""
        state = self._state
        if state.fact("planned") != settings:
            state.forget_requests()
            state.record(planned=settings)
        requests, failures = [], []
        for index, row in self._rows():
            if state.has_request(index) or ((known := state.outcome(index)) and known.error is not None):
                continue
            if known and (checked := self.form.checked(known)) != known:  # an earlier release made no checks
                failures.append((index, checked))
            try:
                endpoint, body = self._builder.build(row)
                requests.append((index, _digest(endpoint, body), _is_repeatable(endpoint, body)))
            except RowError as error:
                failures.append((index, known or Outcome.failure(str(error))))
            if len(requests) + len(failures) >= _PLANNED_AT_ONCE:
                state.store_plan(requests, failures)
                requests, failures = [], []
        state.store_plan(requests, failures)

    def _lines(self) -> Iterator[Line]:
        """Yield the request of each row that has no outcome, and will not get another row's."""
        for index, row in self._rows():
            if self._state.needs_computing(index):
                try:
                    yield range(index, index + 1), *self._builder.build(row)
                except RowError as error:  # a file that it names has gone since the plan
                    self._state.store([(index, Outcome.failure(str(error)))])


def _digest(endpoint: str, body: Json) -> bytes:
    deciding = sorted((name, value) for name, value in body.items() if name != "truncate")
    return hashlib.blake2b(json.dumps([endpoint, deciding]).encode(), digest_size=16).digest()


def _is_repeatable(endpoint: str, body: Json) -> bool:
    """Whether the request gets the same answer each time. A custom task has to run for each row, for its steps."""
    if endpoint != EMBEDDINGS and "input" in body:
        return False
    return endpoint == EMBEDDINGS or body.get("temperature") == 0 or body.get("seed") is not None
