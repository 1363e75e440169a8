"""Receives, decodes and stores a request's media, and finds the prompt tokens that stand for them."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby, islice

from msgspec.structs import replace

from headrace.broker.batch_store import BatchStore
from headrace.event_loop import Threads
from headrace.files import FileStore, Missing
from headrace.media import HEARING_RATE, BadMedia
from headrace.media.sources import from_base64, receive
from headrace.messages import AudioConfig, Card, Media, MediaKind, VisionConfig
from headrace.requests.errors import ApiError, invalid
from headrace.requests.models import Models
from headrace.requests.request import ChatRequest, Json, MediaPart
from headrace.service import new_id
from headrace.settings.common import listed
from headrace.settings.gateway import GatewaySettings

_decode = Threads("media", each=2, total=3).run  # few, since a decoded picture can take 200 MB
_BYTES_A_SECOND = 2 * HEARING_RATE


@dataclass(frozen=True)
class Insert:
    """A picture or a stretch of sound whose embeddings go into the prompt."""

    media: Media  # with no file or spans yet
    data: bytes
    placeholder: str  # what the chat template writes for it
    text: str  # what replaces the placeholder
    token: int  # the token that stands for one embedding in that text
    count: int  # how often the text has that token


@dataclass
class Attachments:
    """The media of one request. Its limits on their number and length apply to all of them together."""

    settings: GatewaySettings
    files: dict[str, bytes] = field(default_factory=dict)  # all that must be stored, by digest
    inserts: dict[str, list[Insert]] = field(default_factory=dict)  # by the `param` of their part
    recordings: list[Media] = field(default_factory=list)  # for the transcription model
    gaps: dict[str, str] = field(default_factory=dict)  # by `param` too: the mark that a transcript will replace
    _seconds: float = 0.0

    def all_inserts(self) -> list[Insert]:
        return [insert for inserts in self.inserts.values() for insert in inserts]

    async def receive_inserts(self, request: ChatRequest, card: Card) -> None:
        """Receive the parts that the text model takes in itself: pictures, videos and, if it has audio, recordings."""
        parts = [part for part in request.media_parts() if part.kind != "audio" or card.audio]
        param, limit, tokens = request.param("messages"), self.settings.max_media_parts, 0
        if len(parts) > limit:
            message = f"the messages have {len(parts)} media parts, and the limit is {limit} (--max-media-parts)"
            raise invalid(param, message, "media_too_large")
        for part in parts:
            with _blaming(part.param):
                sound = card.audio if part.kind == "audio" else None
                inserts = await (self._stretches(part, sound) if sound else self._pictures(part, card))
            self.inserts[part.param] = inserts
            self.files |= {insert.media.digest: insert.data for insert in inserts}
            if (tokens := tokens + sum(insert.count for insert in inserts)) > card.context:
                message = f"this model's maximum context length is {card.context} tokens, but the media up to"
                advice = 'send less, or pictures with "detail": "low"'
                raise invalid(param, f"{message} {part.param} take {tokens}; {advice}", "context_length_exceeded")

    async def receive_for_transcription(self, request: ChatRequest, models: Models) -> None:
        """Receive a conversation's recordings, and give each a gap in the prompt for its transcript."""
        for part in (part for part in request.media_parts() if part.kind == "audio"):
            if len(self.gaps) == (limit := self.settings.max_media_parts):
                message = f"the messages have more than {limit} recordings, which is the limit (--max-media-parts)"
                raise invalid(request.param("messages"), message, "media_too_large")
            await models.card_of_kind("transcription", param=part.param)  # before any decoding is wasted
            await self.receive_recording(part.source, part.param)
            self.gaps[part.param] = secrets.token_hex(16)

    async def receive_recording(self, source: str | bytes, param: str) -> None:
        with _blaming(param):
            samples = await self._samples(source)
        self.recordings.append(media := await _decode(lambda: _media("audio", samples)))
        self.files[media.digest] = samples

    async def _fetch(self, url: str) -> bytes:
        return await receive(url, listed(self.settings.media_hosts), self.settings.max_media_bytes)

    async def _samples(self, source: str | bytes) -> bytes:
        """Decode a recording. A string is base64, unless it has the colon or the dot of a URL or a path."""
        from headrace.media.sound import decode_sound

        if isinstance(source, bytes):
            data = source
        elif ":" in source[:8] or "." in source[:4096]:
            data = await self._fetch(source)
        else:
            data = await _decode(lambda: from_base64(source, self.settings.max_media_bytes))
        samples = await _decode(lambda: decode_sound(data, self.settings.max_audio_seconds, self._seconds))
        self._seconds += len(samples) / _BYTES_A_SECOND
        return samples

    async def _stretches(self, part: MediaPart, config: AudioConfig) -> list[Insert]:
        """Cut a recording into the longest stretches that the model takes."""
        samples, step = await self._samples(part.source), len(config.tokens) * _BYTES_A_SECOND

        def stretch(start: int) -> Insert:
            data = samples[start : start + step]
            data += bytes(-len(data) % _BYTES_A_SECOND)  # the card gives token counts only for whole seconds
            count = config.tokens[len(data) // _BYTES_A_SECOND - 1]
            text = config.opening + config.mark * count + config.closing
            return Insert(_media("audio", data), data, config.placeholder, text, config.token, count)

        return await _decode(lambda: [*map(stretch, range(0, len(samples), step))])

    async def _pictures(self, part: MediaPart, card: Card) -> list[Insert]:
        """Decode a picture, or a video's frames.

        Frames are cut here, so that no answer depends on a worker's FFmpeg.
        """
        vision, settings = card.vision, self.settings
        if vision is None:
            raise BadMedia(f"the model {card.model} cannot see, so it takes no {part.label}", "unsupported_parameter")
        data, pixels = await self._fetch(part.source), settings.max_image_pixels

        def frames() -> list[Insert]:
            from headrace.media.video import sample_frames

            files = sample_frames(data, settings.max_video_frames, settings.max_video_seconds, pixels)
            return [_picture(file, vision, part.detail != "high", pixels) for file in files]

        return await _decode(
            frames if part.kind == "video" else lambda: [_picture(data, vision, part.detail == "low", pixels)]
        )


class MediaStore:
    """Keeps media in the file store, by tenant and hash, for as long as a request claims them."""

    def __init__(self, batch_store: BatchStore, files: FileStore) -> None:
        self._batch_store = batch_store
        self._files = files

    async def keep(self, media: Media, data: bytes, tenant: str, uid: str) -> Media:
        """Store the bytes, and return `media` with its `file`. Call it just before the request `uid` is submitted."""
        contents = f"media/tenant={tenant}/{media.digest}"
        if known := await self._batch_store.claim_media(uid, contents):
            with suppress(Missing):  # a store that lost the file gets it again
                await self._files.read(known, len(data) - 1, len(data))
                return replace(media, file=known)
        # A fresh name, so that nobody writes a file that another reads or is about to remove.
        name = f"{contents}.{new_id()}"
        await self._batch_store.claim_media(uid, contents, name)
        async with self._files.writing(name) as file:
            await file.write(data)
        await self._batch_store.share_media(contents, name)
        return replace(media, file=name)


def with_spans(inserts: Sequence[Insert], tokens: Sequence[int], param: str) -> list[Media]:
    """Each insert's media, with the runs of prompt tokens that its embeddings replace."""
    places = {token: [at for at, it in enumerate(tokens) if it == token] for token in {it.token for it in inserts}}
    if any(len(found) != sum(it.count for it in inserts if it.token == token) for token, found in places.items()):
        raise invalid(param, "the text has a special token that stands for media; remove it")
    unused, media = {token: iter(found) for token, found in places.items()}, []
    for insert in inserts:
        own = enumerate(islice(unused[insert.token], insert.count))
        runs = [[at for _, at in run] for _, run in groupby(own, lambda pair: pair[1] - pair[0])]
        media.append(replace(insert.media, spans=[(run[0], len(run)) for run in runs]))
    return media


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    """Turn the failure to use a file into an ApiError that names its field."""
    try:
        yield
    except BadMedia as error:
        raise invalid(param, f"{param}: {error}", error.code) from None
    except ModuleNotFoundError as error:
        message = f'{param} needs {error.name}; the operator must install the "media" extra'
        raise ApiError(501, message, param=param, code="media_not_installed") from None


def _media(kind: MediaKind, data: bytes, options: Json | None = None) -> Media:
    return Media(kind=kind, digest=hashlib.sha256(data).hexdigest(), options=options or {})


def _picture(data: bytes, vision: VisionConfig, low_detail: bool, max_pixels: int) -> Insert:
    from headrace.media.pictures import decode_picture, grid_of, text_of

    grid = grid_of(vision, decode_picture(data, max_pixels).size, low_detail)
    media, count = _media("image", data, {"grid": list(grid)}), (grid[0] * grid[1] + 1) * vision.tokens
    return Insert(media, data, vision.placeholder, text_of(vision, grid), vision.token, count)
