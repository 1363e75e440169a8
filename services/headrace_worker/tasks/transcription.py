"""Transcribes each of a job's recordings, in stretches of 30 seconds. Each stretch is a call, and so is journalled."""

import math
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from headrace.media import HEARING_RATE
from headrace.messages import Choice, Job, Result, Usage
from headrace.tasks.errors import TaskError
from headrace_worker.engine.interface import Attachment
from headrace_worker.tasks.context import Sample, TaskContext

_TICKS = 50  # Whisper's time stamps in a second
_TICK_BYTES = 2 * HEARING_RATE // _TICKS
_STRETCH = 30 * _TICKS
_PAUSE = _TICKS // 5
_SHORTEST = _TICKS // 10
_SILENCE = 16  # of 32,768; in a stretch that never gets louder, Whisper would invent words
# The thresholds of Whisper's paper. A stretch that loops or is unsure is tried again, warmer.
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_LOOPING, _UNSURE, _NO_SPEECH = 2.4, -1.0, 0.6


@dataclass(frozen=True)
class _Heard:
    sample: Sample
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @property
    def is_silence(self) -> bool:
        return self.no_speech_prob > _NO_SPEECH and self.avg_logprob < _UNSURE

    @property
    def is_good(self) -> bool:
        return self.is_silence or (self.compression_ratio <= _LOOPING and self.avg_logprob >= _UNSURE)


async def run(job: Job, context: TaskContext) -> Result:
    listener = _Listener(job, context)
    choices = [await listener.transcribe(index, recording) for index, recording in enumerate(context.attachments)]
    return Result(choices, listener.usage)


def _until_pause(data: bytes, seek: int) -> int:
    """Find where to end a stretch: at the quietest moment of its last five seconds.

    Whisper drops a word that is cut.
    """

    def loudness(end: int) -> int:
        middle, reach = (seek + end) * _TICK_BYTES, _PAUSE // 2 * _TICK_BYTES
        return sum(map(abs, array("h", data[middle - reach : middle + reach])[::3]))

    return min(range(_STRETCH, _STRETCH - 5 * _TICKS, -_PAUSE // 2), key=loudness)


class _Listener:
    def __init__(self, job: Job, context: TaskContext) -> None:
        self.usage = Usage()
        self._job, self._context = job, context
        self._end, self._zero = context.card.eos_tokens[0], self._token("notimestamps") + 1
        self._languages = {self._token(code): name for code, name in context.card.languages.items()}
        hint = " ".join(job.options.get("prompt", "").split())
        known = [it for it in context.tokenizer.encode(f" {hint}", add_special=False) if it < self._end]
        known = [self._token("startofprev"), *known[2 - context.card.context // 2 :]] if hint else []
        self._prompt = [*known, self._token("startoftranscript")]

    async def transcribe(self, index: int, recording: Attachment) -> Choice:
        asked = self._job.options.get("language")
        language: tuple[int, ...] = (self._token(asked),) if asked else ()
        segments: list[dict[str, Any]] = []
        seek, total = 0, len(recording.data) // _TICK_BYTES
        while total - seek >= _SHORTEST:
            length = total - seek if total - seek <= _STRETCH else _until_pause(recording.data, seek)
            samples = recording.data[seek * _TICK_BYTES : (seek + length) * _TICK_BYTES]
            if any(abs(it) > _SILENCE for it in array("h", samples)):
                heard = await self._hear(Attachment(recording.media, samples), language)
                if not heard.is_silence:
                    language = tuple(it for it in heard.sample.tokens[:1] if it in self._languages)
                    spans, length = self._spans(heard.sample, length)
                    segments += self._segments(heard, spans, seek, len(segments))
            seek += length
        name = self._languages[language[0]] if language else "english" if len(self._languages) == 1 else "unknown"
        details = {"language": name, "duration": round(len(recording.data) / 2 / HEARING_RATE, 3), "segments": segments}
        text = "".join(segment["text"] for segment in segments).strip()
        return Choice(index=index, task="transcription", text=text, finish="stop", details=details)

    async def _hear(self, stretch: Attachment, language: tuple[int, ...]) -> _Heard:
        """Transcribe a stretch at rising temperatures.

        Returns the first good try, or else the likeliest that does not loop.
        """
        context, first, tries = self._context, self._job.sampling.temperature, []
        for temperature in (first, *(it for it in _TEMPERATURES if it > first)):
            length = context.card.context // 2
            sampling = replace(self._job.sampling, max_tokens=length, temperature=temperature, allowed=language)
            (sample,) = await context.sample(self._prompt, sampling, attachments=[stretch])
            self.usage += sample.usage
            text = self._text(sample.tokens).strip().encode()
            written = [it.logprob for it in sample.logprobs if not self._end < it.token < self._zero]
            no_speech, ratio = math.exp(sample.logprobs[0].top[0][1]), len(text) / len(zlib.compress(text))
            tries.append(_Heard(sample, temperature, sum(written) / len(written), ratio, no_speech))
            if tries[-1].is_good:
                return tries[-1]
        return max(tries, key=lambda it: (it.compression_ratio <= _LOOPING, it.avg_logprob))

    def _spans(self, sample: Sample, length: int) -> tuple[list[tuple[int, int, list[int]]], int]:
        """Each segment's start, end and tokens, and how far the stretch is done with."""
        spans: list[tuple[int, int, list[int]]] = []
        start: int | None = None
        words: list[int] = []
        for token in sample.tokens:
            if token < self._end:
                words.append(token)
            elif token >= self._zero and start is None:
                start = min(token - self._zero, length)
            elif token >= self._zero and start is not None:
                spans.append((start, min(token - self._zero, length), words))
                start, words = None, []
        if start is None:
            return spans, length
        # A segment that has no end was cut off by the stretch's, so the next stretch begins with it.
        if spans and spans[-1][1] and length - spans[-1][1] > _PAUSE:
            return spans, spans[-1][1]
        return [*spans, (start, length, words)], length

    def _segments(
        self, heard: _Heard, spans: list[tuple[int, int, list[int]]], seek: int, first: int
    ) -> Iterator[dict[str, Any]]:
        names = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
        scores = {name: round(getattr(heard, name), 4) for name in names}
        said = [(start, end, words) for start, end, words in spans if start < end and self._text(words).strip()]
        for id, (start, end, words) in enumerate(said, first):
            times = {"seek": 2 * seek, "start": (seek + start) / _TICKS, "end": (seek + end) / _TICKS}
            yield {"id": id, **times, "text": self._text(words), "tokens": words, **scores}

    def _text(self, tokens: list[int]) -> str:
        return self._context.tokenizer.decode([token for token in tokens if token < self._end])

    def _token(self, name: str) -> int:
        token: int | None = self._context.tokenizer.backend.token_to_id(f"<|{name}|>")
        if token is None:
            raise TaskError(f"the speech model's tokenizer lacks <|{name}|>")
        return token
