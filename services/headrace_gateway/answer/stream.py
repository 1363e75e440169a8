"""Makes a request's events from its journal entries, its jobs' results and its answer, in whatever overlap they come.

Each event is one step of the position, so a client that has seen any one of them can go on from exactly there.
"""

from collections.abc import Iterator, Sequence

from headrace.broker.records import Settled, State, Wrote
from headrace.messages import Choice, Entry, Finish, Logprob, Result, Status, encode
from headrace.protocols.openai.choices import ChoiceWriter, Form, Json
from headrace.protocols.openai.whole import extras, failure, usage, with_extras
from headrace.requests.errors import ApiError
from headrace_gateway.answer.position import Position

DONE = b"data: [DONE]\n\n"


class Gap(Exception):
    """Something came before this that the stream has not had. The request's state has it."""


class _Track:
    """A choice that has begun and not finished."""

    __slots__ = ("characters", "logprobs", "owed", "template", "writer")

    def __init__(self, writer: ChoiceWriter, owed: tuple[int, int] | None) -> None:
        self.writer = writer
        self.characters = self.logprobs = 0
        self.owed = owed  # on resuming: what the client has, and the writer has yet to be brought up to
        self.template: tuple[bytes, bytes] | None = None  # an event's bytes around its text


class Stream:
    def __init__(self, form: Form, with_usage: bool, last_event: str | None = None) -> None:
        shape, choices = form.shape, sum(outline.choices for outline in form.request.outlines)
        self.over = False
        self._form = form
        self._with_usage = with_usage
        self._position = Position.read(last_event, choices) if last_event else Position()
        self._tracks: dict[int, _Track] = {}
        self._prompt_logprobs: dict[int, Sequence[Logprob]] = {}
        self._head = b"\ndata: " + encode(form.envelope(streamed=True))[:-1] + b',"choices":['
        self._plain = form.spelling is None and shape.thinking == "never" and shape.calls == "never"

    def events(self, news: State | Wrote | Settled) -> Iterator[bytes]:
        if isinstance(news, Wrote):
            if isinstance(news.record, Entry):
                return self._entry(news.index, news.record)
            return self._result(news.index, news.record.choices)
        if news.answer:
            return self._answer(news.status, news.answer)
        if isinstance(news, Settled):
            raise Gap
        return self._state(news)

    def _state(self, state: State) -> Iterator[bytes]:
        for job in sorted(state.results.keys() | state.journals.keys()):
            if job in state.results:
                yield from self._result(job, state.results[job].choices)
            visible = [entry for entry in state.journals.get(job, ()) if entry.visible]
            for entry in sorted(visible, key=lambda entry: entry.choice):
                yield from self._entry(job, entry)

    def _entry(self, job: int, entry: Entry) -> Iterator[bytes]:
        index = self._form.request.outlines[job].first_choice + entry.choice
        if entry.choice == entry.position == 0:
            self._prompt_logprobs[job] = entry.prompt_logprobs
        if self._position.has_finished(index):
            return
        if entry.choice and self._form.spelling and self._form.shape.echoes and job not in self._prompt_logprobs:
            return  # its echo needs what comes with the job's first choice; the gap that this leaves is filled later
        if event := self._advance(job, index, entry.offset, entry.text, entry.position, entry.logprobs):
            yield event
        if entry.finish and not self._form.shape.staged:
            yield self._finish(index, entry.finish, {})

    def _result(self, job: int, choices: list[Choice]) -> Iterator[bytes]:
        self._prompt_logprobs[job] = choices[0].prompt_logprobs
        for choice in choices:
            if not self._position.has_finished(choice.index):
                if event := self._advance(job, choice.index, 0, choice.text, 0, choice.logprobs):
                    yield event
                yield self._finish(choice.index, choice.finish, extras(choice))
        del self._prompt_logprobs[job]

    def _answer(self, status: Status, answer: Result) -> Iterator[bytes]:
        for job, outline in enumerate(self._form.request.outlines):
            yield from self._result(job, answer.choices[outline.first_choice : outline.first_choice + outline.choices])
        if self._with_usage and not self._position.ended:
            self._position.ended = True
            yield b'id: %b%b],"usage":%b}\n\n' % (self._position.id(), self._head, encode(usage(answer.usage)))
        if status == "failed":
            yield error_event(failure(answer))
        self.over = True
        yield DONE

    def _advance(
        self, job: int, index: int, offset: int, text: str, position: int, logprobs: Sequence[Logprob]
    ) -> bytes | None:
        """The event for whatever is new in a run of text and logprobs that starts at `offset` and `position`."""
        track = self._tracks.get(index)
        first = track is None
        if offset > (track.characters if track else 0) or (logprobs and position > (track.logprobs if track else 0)):
            raise Gap
        if track is None:
            track = self._tracks[index] = _Track(ChoiceWriter(self._form, job, index), self._position.of(index))
        text, logprobs = text[track.characters - offset :], logprobs and logprobs[track.logprobs - position :]
        track.characters += len(text)
        track.logprobs += len(logprobs)

        if track.owed:
            characters, count = track.owed
            track.writer.piece(text[:characters], logprobs[:count], self._prompt_logprobs.get(job, ()))
            track.owed = max(characters - len(text), 0), max(count - len(logprobs), 0)
            text, logprobs, first = text[characters:], logprobs[count:], False
            if any(track.owed):
                return None
            track.owed = None
        if not (text or logprobs or first):
            return None

        self._position.advance(index, track.characters, track.logprobs)
        if self._plain and not first:
            before, after = track.template or self._template(track)
            return b"id: " + self._position.id() + before + encode(text) + after
        choice = track.writer.piece(text, logprobs, self._prompt_logprobs.get(job, ()))
        return None if choice.get("delta") == {} and not logprobs else self._event(choice)

    def _finish(self, index: int, finish: Finish, extra: Json) -> bytes:
        choice = self._tracks.pop(index).writer.piece("", (), (), finish)
        self._position.finish(index)
        return self._event(with_extras(self._form, choice, extra))

    def _event(self, choice: Json) -> bytes:
        return b"id: %b%b%b]}\n\n" % (self._position.id(), self._head, encode(choice))

    def _template(self, track: _Track) -> tuple[bytes, bytes]:
        before, _, after = encode(track.writer.piece("*", (), ())).partition(b'"*"')
        track.template = self._head + before, after + b"]}\n\n"
        return track.template


def error_event(error: ApiError) -> bytes:
    return b"data: %b\n\n" % encode(error.body())
