"""Speaks a job's text, or the answer that the stage before it gave. It keeps no journal: a second run says the same."""

import asyncio
import base64
import re

import msgspec
from msgspec.structs import replace

from headrace.media import SPEAKING_RATE
from headrace.messages import Choice, Job, Result
from headrace.requests.events import ChoiceReader, End, Text
from headrace.requests.request import Forms
from headrace.tasks.errors import TaskError
from headrace_worker.tasks.context import TaskContext

_MOST_BYTES = 16 << 20  # of a job's audio, which is part of its answer and so lies in Redis
_MOST_CHARACTERS = 16_384
_MARKUP = re.compile(r"^[ \t]*(#+|[-*>])[ \t]+|\*\*|`+|(?<!\w)\*(?=\w)|(?<=\w)\*(?!\w)", re.MULTILINE)


async def run(job: Job, context: TaskContext) -> Result:
    given = job.given or Result([Choice(index=0, task="speech", text=job.text, finish="stop")])
    choices, size = [], 0
    for choice in given.choices:
        text = choice.text
        if job.given:  # neither thinking nor tool calls are read out
            forms = msgspec.convert(job.options.get("forms", {}), Forms)
            reader = ChoiceReader(job.options["thinking"], job.options["calls"], forms=forms)
            events = reader.read(text, end=End("stop"))
            text = "".join(event.text for event in events if isinstance(event, Text))
        if len(text) > _MOST_CHARACTERS:
            raise TaskError(f"the answer has {len(text):,} characters, and {_MOST_CHARACTERS:,} can be spoken")
        if text.strip():
            data, seconds = await _spoken(_MARKUP.sub("", text) if job.given else text, job, context)
            if (size := size + len(data)) > _MOST_BYTES:
                raise TaskError(f"the speech takes more than {_MOST_BYTES:,} bytes; ask for mp3 or opus, or less text")
            audio = {"data": base64.b64encode(data).decode(), "format": job.options["format"], "transcript": text}
            audio |= {"sample_rate": SPEAKING_RATE, "channels": 1, "duration": round(seconds, 3)}
            choice = replace(choice, details=choice.details | {"audio": audio})
        choices.append(choice)
    return replace(given, choices=choices)


async def _spoken(text: str, job: Job, context: TaskContext) -> tuple[bytes, float]:
    from headrace.media.sound import encode_sound

    samples, rate = await context.speak(text, job.options["voice"])
    return await asyncio.to_thread(encode_sound, samples, rate, job.options["format"], job.options.get("speed", 1.0))
