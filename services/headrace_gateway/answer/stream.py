"""Makes a request's events from its journal entries, its jobs' results and its answer, in whatever overlap they come.

An entry holds a chunk of tokens, and each of those becomes an event. Each event is one step of the position, so a
client that has seen any one of them can go on from exactly there.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import msgspec

from headrace.broker.records import Settled, State, Wrote
from headrace.messages import Choice, Entry, Logprob, Result, Status
from headrace.protocols import ChoiceWriter, Reply
from headrace.requests.events import Aside, ChoiceReader, End, details_of
from headrace_gateway.answer.position import Position

_EVENT = b"id: %b\n%b"
_NUMBERED_EVENT = b"%.0b%b"  # without the position


class Gap(Exception):
    """Something came before this that the stream has not had. The request's state has it."""


@dataclass(slots=True)
class _Track:
    """A choice that has begun and not finished."""

    reader: ChoiceReader
    writer: ChoiceWriter
    owed: tuple[int, int] | None  # on resuming: what the client has, and these two have yet to be brought up to
    characters: int = 0
    logprobs: int = 0
    aside: int = 0  # the journal's line of the latest one that the client has


class Stream:
    def __init__(self, reply: Reply, with_usage: bool, last_event: str | None = None) -> None:
        """`last_event` is a long id."""
        shape, choices = reply.shape, sum(outline.choices for outline in reply.request.outlines)
        self.reply = reply
        self.over = False
        self.position = Position.read(last_event, choices) if last_event and not reply.numbered else Position()
        self._event = _NUMBERED_EVENT if reply.numbered else _EVENT
        self._with_usage = with_usage
        self._tracks: dict[int, _Track] = {}
        self._prompt_logprobs: dict[int, Sequence[Logprob]] = {}
        self._only_text = not shape.tokenizer and shape.thinking == "never" and shape.calls == "never"

    def events(self, news: State | Wrote | Settled) -> Iterator[bytes]:
        for record in _records_in(news):
            if record.fingerprint is not None:
                self.reply.made_by(record.fingerprint)
        if isinstance(news, Wrote):
            if news.record is None:
                raise Gap
            if isinstance(news.record, Entry):
                return (self._aside if news.record.aside else self._entry)(news.index, news.record)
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
            shown = [entry for entry in state.journals.get(job, ()) if entry.visible or entry.aside]
            for entry in sorted(shown, key=lambda entry: entry.choice):
                yield from (self._aside if entry.aside else self._entry)(job, entry)

    def _aside(self, job: int, entry: Entry) -> Iterator[bytes]:
        """A task that has asides has no logprobs, so the position keeps the latest aside's line in their place."""
        index = self.reply.request.outlines[job].first_choice
        characters, seen = self.position.of(index) or (0, 0)
        if entry.line <= seen or self.position.has_finished(index):
            return
        track = self._track(job, index)
        track.aside = entry.line
        value = {"text": entry.text, "offset": entry.offset} if entry.aside == "draft" else msgspec.Raw(entry.text)
        if event := entry.text and track.writer.write([Aside({str(entry.aside): value})]):
            yield self._event % (self.position.advance(index, characters, entry.line), event)

    def _entry(self, job: int, entry: Entry) -> Iterator[bytes]:
        shape, index = self.reply.shape, self.reply.request.outlines[job].first_choice + entry.choice
        track = self._tracks.get(index)
        if track and self._only_text and entry.interval == 1 and not track.owed and entry.offset == track.characters:
            advance, write = self.position.advance, track.writer.write_text  # the usual case, in short
            for text in filter(None, entry.texts):
                track.characters += len(text)
                yield self._event % (advance(index, track.characters, track.aside), write(text))
        else:
            if entry.choice == entry.position == 0:
                self._prompt_logprobs[job] = entry.prompt_logprobs
            if self.position.has_finished(index):
                return
            if entry.choice and shape.tokenizer and shape.echoes and job not in self._prompt_logprobs:
                return  # its echo needs what comes with the job's first choice; this leaves a gap, to be filled later
            offset = entry.offset
            for at in range(0, len(entry.texts), entry.interval):
                text, logprobs = (
                    "".join(entry.texts[at : at + entry.interval]),
                    entry.logprobs[at : at + entry.interval],
                )
                yield from self._advance(job, index, offset, text, entry.position + at, logprobs)
                offset += len(text)
        if entry.finish and not shape.staged:
            yield self._finish(index, End(entry.finish))

    def _result(self, job: int, choices: list[Choice]) -> Iterator[bytes]:
        self._prompt_logprobs[job] = choices[0].prompt_logprobs
        for choice in choices:
            if not self.position.has_finished(choice.index):
                yield from self._advance(job, choice.index, 0, choice.text, 0, choice.logprobs)
                yield self._finish(choice.index, End(choice.finish, details_of(choice)))
        del self._prompt_logprobs[job]

    def _answer(self, status: Status, answer: Result) -> Iterator[bytes]:
        for job, outline in enumerate(self.reply.request.outlines):
            yield from self._result(job, answer.choices[outline.first_choice : outline.first_choice + outline.choices])
        if self._with_usage and not self.position.ended:
            yield self._event % (self.position.end(), self.reply.usage_event(answer.usage))
        self.over = True
        yield self.reply.last_events(status, answer)

    def _advance(
        self, job: int, index: int, offset: int, text: str, position: int, logprobs: Sequence[Logprob]
    ) -> Iterator[bytes]:
        """The event, if any, for what is new in a run of text and logprobs that starts at `offset` and `position`."""
        track = self._tracks.get(index)
        first = track is None
        if offset > (track.characters if track else 0) or (logprobs and position > (track.logprobs if track else 0)):
            raise Gap
        track = self._track(job, index)
        text, logprobs = text[track.characters - offset :], logprobs and logprobs[track.logprobs - position :]
        track.characters += len(text)
        track.logprobs += len(logprobs)

        if track.owed:
            characters, count = track.owed
            track.writer.write(track.reader.read(text[:characters], logprobs[:count]))
            track.owed = max(characters - len(text), 0), max(count - len(logprobs), 0)
            text, logprobs, first = text[characters:], logprobs[count:], False
            if any(track.owed):
                return
            track.owed = None
        if text or logprobs or first:
            id = self.position.advance(index, track.characters, track.logprobs or track.aside)
            if event := track.writer.write(track.reader.read(text, logprobs)):
                yield self._event % (id, event)

    def _track(self, job: int, index: int) -> _Track:
        if index not in self._tracks:
            shape, owed = self.reply.shape, self.position.of(index)
            reader = ChoiceReader(shape.thinking, shape.calls, self._prompt_logprobs.get(job, ()), shape.forms)
            track = self._tracks[index] = _Track(reader, self.reply.choice(job, index), owed)
            if owed and not shape.tokenizer:
                track.owed, track.aside = (owed[0], 0), owed[1]
        return self._tracks[index]

    def _finish(self, index: int, end: End) -> bytes:
        track = self._tracks.pop(index)
        return self._event % (self.position.finish(index), track.writer.write(track.reader.read("", (), end)))


def _records_in(news: State | Wrote | Settled) -> Iterable[Entry | Result]:
    if isinstance(news, Wrote):
        return (news.record,) if news.record else ()
    if news.answer:
        return (news.answer,)
    return () if isinstance(news, Settled) else chain(news.results.values(), *news.journals.values())
