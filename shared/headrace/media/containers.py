"""Opens a video or sound file so that FFmpeg reads those bytes and nothing else."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import av
from av.container import InputContainer

from headrace.media import BadMedia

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


_SLACK = 256  # bytes; some recorders count the header in with the samples
_VAST = 1 << 28  # a program that writes WAV or AVI to a pipe cannot know the length, and states one beyond this
_MOST_CHUNKS = 1 << 16
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def missing_bytes(data: bytes) -> int:
    """Of a WAV, AVI, MP4 or Matroska file. 0 for a whole one, for one that states no length, and for other formats."""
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
    """Of the last box of samples. A size of 1 stands for a wider one behind it, and 0 for the rest of the file."""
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
    """Behind an id of four bytes comes the size, whose leading zeros tell its width. All ones means unknown."""
    at = start + 4
    width = 9 - int.from_bytes(data[at : at + 1]).bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[at : at + width]) & unknown
    return 0 if size == unknown else at + width + size
