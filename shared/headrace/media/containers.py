"""Opens a video or sound file so that FFmpeg reads those bytes and nothing else."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import av
from av.container import InputContainer

from headrace.media import BadMedia
from headrace.media.headers import missing_bytes

# Playlists, manifests and the like (hls, concat, dash, sdp) name other files and hosts, so only these are let in.
_DEMUXERS = "mov,matroska,avi,gif,wav,mp3,flac,ogg,aac"


@contextmanager
def opened(data: bytes, expected: str, most_pixels: int = 1) -> Iterator[InputContainer]:
    """`expected` names the formats for the client. Errors in the block become BadMedia too."""
    if missing := missing_bytes(data):
        raise cut_short(f"its last {missing:,} bytes")
    options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
    limits = decoder_limits(most_pixels)  # opening already decodes a little
    try:
        container = av.open(
            io.BytesIO(data), "r", options=limits, container_options=options, metadata_errors="ignore", io_open=_refuse
        )
    except (av.FFmpegError, OSError, ValueError):
        raise BadMedia(f"the file is damaged, or is not {expected}") from None
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise BadMedia(f"the file is damaged: {str(error.strerror).lower()}") from None


def cut_short(missing: str) -> BadMedia:
    return BadMedia(f"the file is damaged: it is cut short, and lacks {missing}; send all of it")


def decoder_limits(most_pixels: int) -> dict[str, str]:
    """With room for the borders that decoders add to a frame."""
    return {"max_pixels": str(most_pixels * 5 // 4 + (1 << 16))}


def _refuse(*_: object) -> NoReturn:
    raise PermissionError("a media file may not name another")
