"""Makes the jobs that transcribe and speak: by themselves, or as stages before and after a chat."""

import secrets
from dataclasses import dataclass, field

from msgspec.structs import replace

from headrace.catalog import ALL_TASKS
from headrace.lanes import Lane
from headrace.media import SpeechFormat
from headrace.messages import Card, Job, Media, Sampling, Stage
from headrace.protocols.openai.bodies import BaseBody, ChatBody, Json, Part, SpeechBody, TranscriptionBody, VoiceId
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.media import Recordings, decoded, media_of, refusing
from headrace.requests.models import Models
from headrace.requests.shape import Shape
from headrace.settings.gateway import GatewaySettings

# With several voices loaded, these take them in turn.
OPENAI_VOICES = (
    *("alloy", "ash", "coral", "echo", "marin", "cedar", "nova"),
    *("onyx", "sage", "ballad", "shimmer", "fable", "verse"),
)
_MOST_SPOKEN_CHOICES = 4


@dataclass
class Audio:
    """The sound in one request."""

    tenant: str
    settings: GatewaySettings
    models: Models
    files: dict[str, bytes] = field(default_factory=dict)  # by digest
    gaps: list[str] = field(default_factory=list)  # what stands in a chat's text for each transcript
    _recordings: list[Media] = field(default_factory=list)
    _received: Recordings = field(default_factory=Recordings)

    async def transcription(self, body: TranscriptionBody, upload: bytes | None) -> tuple[Lane, Job, Shape]:
        if "word" in (body.timestamp_granularities or ()):
            raise unsupported("timestamp_granularities", "with word; ask for segment")
        card = await self.models.audio_card("transcription", body.model)
        options = {"language": _language(body.language, card), "prompt": body.prompt or ""}
        await self._receive("file", body.file if upload is None else upload)
        sampling = Sampling(max_tokens=0, temperature=body.temperature or 0.0, seed=(body.seed or 0) % 2**63)
        shape = Shape(chat=False, model=card.model, reply=body.response_format or "json")
        return self._lane(card, body), replace(self._hearing(card), sampling=sampling, options=options), shape

    async def speech(self, body: SpeechBody) -> tuple[Lane, Job, Shape]:
        if not any(character.isalnum() for character in body.input):
            raise invalid("input", f"input is {shown(body.input)}, which has nothing to say")
        card = await self.models.audio_card("speech", body.model)
        options = _voice(card, body.voice, body.response_format or "mp3", "voice") | {"speed": body.speed or 1.0}
        job = Job(first_choice=0, text=body.input, tokenizer=card.tokenizer, options=options)
        return self._lane(card, body), job, Shape(chat=False, model=card.model, reply="speech")

    async def with_gaps(self, body: ChatBody) -> ChatBody:
        """Receives the conversation's recordings, and leaves a gap in the text for each one's transcript."""
        messages = list(body.messages)
        for turn, message in enumerate(messages):
            if isinstance(message.content, list) and any(part.type == "input_audio" for part in message.content):
                parts = [
                    await self._gap(part, f"messages[{turn}].content[{number}]") if part.type == "input_audio" else part
                    for number, part in enumerate(message.content)
                ]
                messages[turn] = replace(message, content=parts)
        return replace(body, messages=messages) if self.gaps else body

    async def around(self, body: ChatBody, lane: Lane, job: Job, shape: Shape) -> tuple[Lane, Job]:
        """The chat's job, behind the stage that hears its recordings and before the one that speaks its answer."""
        stages = [(lane, job)]
        if self._recordings:
            card = await self.models.audio_card("transcription", None)
            stages.insert(0, (self._lane(card, body), self._hearing(card)))
        if "audio" in (body.modalities or ()):
            stages.append(await self._speaking(body, shape))
        elif body.audio:
            raise invalid("audio", 'audio needs "modalities": ["text", "audio"]')
        (lane, job), *later = stages
        if not later:
            return lane, job
        shape.staged = True
        return lane, replace(job, then=[Stage(each.name, its) for each, its in later])

    async def _speaking(self, body: ChatBody, shape: Shape) -> tuple[Lane, Job]:
        if (body.n or 1) > _MOST_SPOKEN_CHOICES:
            raise invalid("n", f"n is {body.n}, and the limit for spoken answers is {_MOST_SPOKEN_CHOICES}")
        card = await self.models.audio_card("speech", None, "modalities")
        voice, format = (body.audio.voice, body.audio.format) if body.audio else (None, None)
        options = _voice(card, voice, "pcm" if format == "pcm16" else format or "wav", "audio.voice")
        options |= {"thinking": shape.thinking, "calls": shape.calls}
        return self._lane(card, body), Job(first_choice=0, tokenizer=card.tokenizer, options=options)

    async def _gap(self, part: Part, param: str) -> Part:
        if part.input_audio is None:
            raise invalid(param, f"{param} needs the field input_audio", "missing_required_parameter")
        if len(self.gaps) == self.settings.max_media_parts:
            message = f"the messages have more than {len(self.gaps)} recordings, which is the limit (--max-media-parts)"
            raise invalid("messages", message, "media_too_large")
        await self.models.audio_card("transcription", None, param)
        await self._receive(param, part.input_audio.data)
        self.gaps.append(secrets.token_hex(16))
        return Part("text", self.gaps[-1])

    async def _receive(self, param: str, source: str | bytes) -> None:
        with refusing(param):
            samples = await self._received.samples_of(source, self.settings)
        media = await decoded(lambda: media_of("audio", samples))
        self._recordings.append(media)
        self.files[media.digest] = samples

    def _hearing(self, card: Card) -> Job:
        sampling = Sampling(max_tokens=0, temperature=0.0)
        return Job(first_choice=0, tokenizer=card.tokenizer, sampling=sampling, media=self._recordings)

    def _lane(self, card: Card, body: BaseBody) -> Lane:
        version = ALL_TASKS[card.kind].version
        return Lane(card.kind, version, card.model, card.revision, body.priority or "normal", self.tenant)


def _language(asked: str | None, card: Card) -> str:
    """Takes a code, a tag such as en-US, or an English name. Empty where the model is to tell."""
    name = (asked or "").strip().lower().replace("_", "-").partition("-")[0]
    if name in ("", "auto"):
        return ""
    for code, full in card.languages.items():
        if name in (code, full):
            return code
    message = f"language is {shown(asked)}, but {card.model} knows only {', '.join(sorted(card.languages))}"
    raise invalid("language", message)


def _voice(card: Card, asked: str | VoiceId | None, format: SpeechFormat, param: str) -> Json:
    name = asked.id if isinstance(asked, VoiceId) else asked or card.voices[0]
    if name.lower() in OPENAI_VOICES and name not in card.voices:
        name = card.voices[OPENAI_VOICES.index(name.lower()) % len(card.voices)]
    if name not in card.voices:
        message = f"there is no voice {shown(name)}; the voices are {', '.join(card.voices + OPENAI_VOICES)}"
        raise invalid(param, message)
    return {"voice": name, "format": format}
