"""Receives the media in a conversation, and finds the tokens that stand for them."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import TypeVar

from msgspec.structs import replace

from headrace.media import HEARING_RATE, BadMedia
from headrace.media.sources import from_base64, receive
from headrace.messages import Card, Media, MediaKind, VisionConfig
from headrace.protocols.openai.bodies import Json, MediaUrl, Message, Part
from headrace.requests.errors import ApiError, invalid
from headrace.settings.common import listed
from headrace.settings.gateway import GatewaySettings

T = TypeVar("T")

_decoders = ThreadPoolExecutor(2, "media")  # few, since a decoded picture can take 200 MB
_SECOND = 2 * HEARING_RATE  # in bytes


@dataclass(frozen=True)
class Insert:
    """A file on its way into a prompt."""

    media: Media  # with no file or spans yet
    data: bytes
    placeholder: str  # what the chat template writes for it
    text: str  # what takes that place
    token: int  # in that text, this token stands for the file's embeddings
    count: int  # so many times


Inserts = Mapping[str, Sequence[Insert]]  # by the part's field, such as "messages[0].content[1]"


@dataclass
class Recordings:
    """Receives the recordings of one request, which share a limit."""

    seconds: float = 0.0

    async def samples_of(self, source: str | bytes, settings: GatewaySettings) -> bytes:
        """Text is base64, unless it has the colon or the dot of a URL or a path."""
        from headrace.media.sound import decode_sound

        if isinstance(source, bytes):
            data = source
        elif ":" in source[:8] or "." in source[:4096]:
            data = await receive(source, listed(settings.media_hosts), settings.max_media_bytes)
        else:
            data = await decoded(lambda: from_base64(source, settings.max_media_bytes))
        samples = await decoded(lambda: decode_sound(data, settings.max_audio_seconds, self.seconds))
        self.seconds += len(samples) / _SECOND
        return samples


async def inserts_of(messages: list[Message], card: Card, settings: GatewaySettings) -> Inserts:
    readers = dict(_READERS)
    if card.audio:
        readers["input_audio"] = partial(_sound, Recordings())
    parts = {
        f"messages[{turn}].content[{number}]": part
        for turn, message in enumerate(messages)
        if isinstance(message.content, list)
        for number, part in enumerate(message.content)
        if part.type in readers
    }
    if len(parts) > settings.max_media_parts:
        message = f"the messages have {len(parts)} media parts, and the limit is {settings.max_media_parts}"
        raise invalid("messages", f"{message} (--max-media-parts)", "media_too_large")
    inserts: dict[str, Sequence[Insert]] = {}
    tokens = 0
    for param, part in parts.items():
        with refusing(param):
            inserts[param] = await readers[part.type](part, card, settings)
        if (tokens := tokens + sum(it.count for it in inserts[param])) > card.context:
            message = f"this model's maximum context length is {card.context} tokens, but the media up to {param}"
            advice = 'send less, or pictures with "detail": "low"'
            raise invalid("messages", f"{message} take {tokens}; {advice}", "context_length_exceeded")
    return inserts


def placed(inserts: Sequence[Insert], tokens: Sequence[int]) -> list[Media]:
    """Each one's media, with the spans of the prompt that stand for it."""
    places = {token: [at for at, it in enumerate(tokens) if it == token] for token in {it.token for it in inserts}}
    if any(len(found) != sum(it.count for it in inserts if it.token == token) for token, found in places.items()):
        raise invalid("messages", "the text has a special token that stands for media; remove it")
    unused, media = {token: iter(found) for token, found in places.items()}, []
    for insert in inserts:
        own = enumerate(islice(unused[insert.token], insert.count))
        runs = [[at for _, at in run] for _, run in groupby(own, lambda pair: pair[1] - pair[0])]
        media.append(replace(insert.media, spans=[(run[0], len(run)) for run in runs]))
    return media


@contextmanager
def refusing(param: str) -> Iterator[None]:
    """Blames this field for a file that cannot be used."""
    try:
        yield
    except BadMedia as error:
        raise invalid(param, f"{param}: {error}", error.code) from None
    except ModuleNotFoundError as error:
        message = f'{param} needs {error.name}; the operator must install the "media" extra'
        raise ApiError(501, message, param=param, code="media_not_installed") from None


async def decoded(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_decoders, work)


def media_of(kind: MediaKind, data: bytes, options: Json | None = None) -> Media:
    return Media(kind=kind, digest=hashlib.sha256(data).hexdigest(), options=options or {})


async def _image(part: Part, card: Card, settings: GatewaySettings) -> list[Insert]:
    vision, link = _vision_config_of(card, part.type), _link_of(part.image_url, part.type)
    data = await receive(link.url, listed(settings.media_hosts), settings.max_media_bytes)
    return [await decoded(lambda: _picture(data, vision, link.detail == "low", settings))]


async def _video(part: Part, card: Card, settings: GatewaySettings) -> list[Insert]:
    """Its frames go on as pictures, so that the answer does not depend on each worker's FFmpeg."""
    vision, link = _vision_config_of(card, part.type), _link_of(part.video_url, part.type)
    data = await receive(link.url, listed(settings.media_hosts), settings.max_media_bytes)

    def frames() -> list[Insert]:
        from headrace.media.video import sample_frames

        files = sample_frames(data, settings.max_video_frames, settings.max_video_seconds, settings.max_image_pixels)
        return [_picture(file, vision, link.detail != "high", settings) for file in files]

    return await decoded(frames)


async def _sound(recordings: Recordings, part: Part, card: Card, settings: GatewaySettings) -> list[Insert]:
    """In stretches that the model can take whole. The last is padded to a whole second, whose tokens are known."""
    if part.input_audio is None:
        raise BadMedia("the part needs the field input_audio", "missing_required_parameter")
    audio_config, samples = card.audio, await recordings.samples_of(part.input_audio.data, settings)
    assert audio_config
    step = len(audio_config.tokens) * _SECOND

    def stretch(start: int) -> Insert:
        data = samples[start : start + step]
        data += bytes(-len(data) % _SECOND)
        count = audio_config.tokens[len(data) // _SECOND - 1]
        text = audio_config.opening + audio_config.mark * count + audio_config.closing
        return Insert(media_of("audio", data), data, audio_config.placeholder, text, audio_config.token, count)

    return await decoded(lambda: [*map(stretch, range(0, len(samples), step))])


def _picture(data: bytes, vision: VisionConfig, low_detail: bool, settings: GatewaySettings) -> Insert:
    from headrace.media.pictures import decode_picture
    from headrace.media.tiles import grid_of, text_of

    grid = grid_of(vision, decode_picture(data, settings.max_image_pixels).size, low_detail)
    media, count = media_of("image", data, {"grid": list(grid)}), (grid[0] * grid[1] + 1) * vision.tokens
    return Insert(media, data, vision.placeholder, text_of(vision, grid), vision.token, count)


def _vision_config_of(card: Card, what: str) -> VisionConfig:
    if card.vision is None:
        raise BadMedia(f"the model {card.model} cannot see, so it takes no {what}", "unsupported_parameter")
    return card.vision


def _link_of(link: MediaUrl | str | None, field: str) -> MediaUrl:
    if link is None:
        raise BadMedia(f"the part needs the field {field}", "missing_required_parameter")
    return MediaUrl(link) if isinstance(link, str) else link


_READERS: dict[str, Callable[[Part, Card, GatewaySettings], Awaitable[list[Insert]]]] = {
    "image_url": _image,
    "video_url": _video,
}
