"""Opens a video or sound file so that FFmpeg reads those bytes and nothing else, and refuses one that is cut short."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import av
from av.container import InputContainer

from headrace.media import BadMedia

# Playlists, manifests and the like (hls, concat, dash, sdp) name other files and hosts, so only these are let in.
_DEMUXERS = "mov,matroska,avi,gif,wav,mp3,flac,ogg,aac"
_SLACK = 256  # bytes; some recorders count the header in with the samples
_VAST = 1 << 28  # a program that writes WAV or AVI to a pipe cannot know the length, and states one beyond this
_MOST_CHUNKS = 1 << 16
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


@contextmanager
def opened(data: bytes, expected: str, most_pixels: int = 1) -> Iterator[InputContainer]:
    """Open a file, and turn FFmpeg's errors in the block into BadMedia. `expected` names the formats for the client."""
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
    """Return FFmpeg's options for a limit on pixels, with room for the borders that decoders add to a frame."""
    return {"max_pixels": str(most_pixels * 5 // 4 + (1 << 16))}


def _refuse(*_: object) -> NoReturn:
    raise PermissionError("a media file may not name another")


def missing_bytes(data: bytes) -> int:
    """Return how much shorter a WAV, AVI, MP4 or Matroska file is than its headers say, or else 0.

    FFmpeg would silently read a truncated file as far as it goes.
    """
    if data.startswith(b"RIFF"):
        stated = _wav_end(data) if data[8:12] == b"WAVE" else 8 + int.from_bytes(data[4:8], "little")
        stated = stated if stated < _VAST else 0
    elif data.startswith(_EBML):
        stated = _matroska_end(data)
    else:
        stated = _mp4_end(data) if data[4:8] == b"ftyp" else 0
    return stated - len(data) if stated > len(data) + _SLACK else 0


def _wav_end(data: bytes) -> int:
    at = 12
    for _ in range(_MOST_CHUNKS):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        if data[at : at + 4] == b"data":
            return at + 8 + size
        if (at := at + 8 + size + size % 2) >= len(data):
            break
    return 0


def _mp4_end(data: bytes) -> int:
    """Find the end of the last box of samples. A size of 1 means that a wider one follows, and 0 the file's rest."""
    at = end = 0
    for _ in range(_MOST_CHUNKS):
        size = int.from_bytes(data[at : at + 4])
        size = int.from_bytes(data[at + 8 : at + 16]) if size == 1 else size
        if size < 8:
            break
        end, at = at + size if data[at + 4 : at + 8] == b"mdat" else end, at + size
    return end


def _matroska_end(data: bytes) -> int:
    segment = _element_end(data, 0)
    return _element_end(data, segment) if data.startswith(_SEGMENT, segment) else 0


def _element_end(data: bytes, start: int) -> int:
    """Find an EBML element's end. Its size follows a 4-byte id; leading zeros tell the width, and all ones unknown."""
    at = start + 4
    width = 9 - int.from_bytes(data[at : at + 1]).bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[at : at + width]) & unknown
    return 0 if size == unknown else at + width + size
