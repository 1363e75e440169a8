"""Samples a video's frames."""

import io
import math
from bisect import bisect_right
from collections.abc import Iterator

from av import Packet, VideoFrame, VideoStream
from av.container import InputContainer
from PIL import Image

from headrace.media import BadMedia, TooLarge
from headrace.media.containers import decoder_limits, opened
from headrace.media.pictures import check_pixels

_Packets = list["Packet[VideoStream]"]

_FORMATS = "an MP4, MOV, WebM, MKV, AVI or GIF video"
_LONGEST_SIDE = 1024  # of a frame that is kept
_MOST_RATE = 120  # frames a second over the longest video, so that time stamps cannot hide a vast number
_MOST_DECODED = 1 << 34  # pixels, or about 8,000 frames of full HD


def sample_frames(data: bytes, most_frames: int, most_seconds: float, most_pixels: int) -> list[bytes]:
    """Return frames as PNG files: one a second, or fewer if that is too many, each from the middle of its interval."""
    with opened(data, _FORMATS, most_pixels) as container:
        stream = _stream_of(container)
        check_pixels(stream.codec_context.width, stream.codec_context.height, most_pixels)
        stream.codec_context.options = decoder_limits(most_pixels)  # the size may change on the way
        packets, seconds = _packets(container, stream, most_seconds)
        wanted = _spread(packets, min(max(math.ceil(round(seconds, 1)), 1), most_frames))
        frames = [_png(frame) for frame in _decode(stream, packets, wanted)]
    if not frames or len(frames) < len(wanted):
        raise BadMedia("the video is damaged: some of its frames cannot be decoded")
    return frames


def _stream_of(container: InputContainer) -> VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & stream.disposition.attached_pic:
            if stream.codec_context is None:
                raise BadMedia("the video's codec is not supported; H.264, H.265, VP9 and AV1 are")
            return stream
    raise BadMedia("the file has no video stream")


def _packets(container: InputContainer, stream: VideoStream, most_seconds: float) -> tuple[_Packets, float]:
    """Read the packets without decoding, and take the length from their time stamps, as a header's may be false."""
    packets: _Packets = []
    first, last = math.inf, -math.inf
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise BadMedia("the video is damaged: it is cut short")
        if packet.size:
            packets.append(packet)
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                first, last = min(first, stamp), max(last, stamp + (packet.duration or 0))
        if len(packets) > most_seconds * _MOST_RATE:
            limit = f"{most_seconds:g} seconds at {_MOST_RATE} frames a second"
            raise TooLarge(f"the video has at least {len(packets):,} frames", limit, "--max-video-seconds")
    if not packets:
        raise BadMedia("the video is damaged: it has no frames")
    seconds = float(max(last - first, 0) * (stream.time_base or 0))
    if seconds > most_seconds:
        raise TooLarge(f"the video lasts {seconds:.1f} seconds", f"{most_seconds:g}", "--max-video-seconds")
    return packets, seconds


def _spread(packets: _Packets, count: int) -> list[int]:
    """Choose packets evenly in time, not in number: a screen recording has frames only where something moves."""
    shown = sorted((at for at, it in enumerate(packets) if not it.is_discard), key=lambda at: packets[at].pts or 0)
    if len(shown) <= count:
        return shown
    starts, last = [packets[at].pts or 0 for at in shown], packets[shown[-1]].duration
    if len(set(starts)) < count:  # it has no time stamps to speak of
        starts, last = list(range(len(shown))), 1
    length = starts[-1] - starts[0]
    length += last or length // (len(shown) - 1)
    middles = (starts[0] + (2 * number + 1) * length // (2 * count) for number in range(count))
    return list(dict.fromkeys(shown[bisect_right(starts, middle) - 1] for middle in middles))


def _decode(stream: VideoStream, packets: _Packets, wanted: list[int]) -> Iterator[VideoFrame]:
    """Yield each wanted packet's frame, skipping ahead to a key frame wherever that is possible."""
    decoder, keys = stream.codec_context, [0, *(at for at, packet in enumerate(packets) if packet.is_keyframe)]
    position = decoded = 0
    ready: list[VideoFrame] = []
    for target in wanted:
        if (key := keys[bisect_right(keys, target) - 1]) > position:
            decoder.flush_buffers()
            position, ready = key, []
        stamp = packets[target].pts
        while True:
            # Frames come out in the order shown, which is not that of their packets.
            ready = [it for it in ready if (position > target if stamp is None or it.pts is None else it.pts >= stamp)]
            if ready or position > len(packets):
                break
            ready = decoder.decode(packets[position] if position < len(packets) else None)
            position += 1
            if (decoded := decoded + decoder.width * decoder.height) > _MOST_DECODED:
                raise BadMedia("the video has too few key frames for its size; shorten it", "media_too_large")
        yield from ready[:1]


def _png(frame: VideoFrame) -> bytes:
    picture: Image.Image = frame.to_image()  # type: ignore[no-untyped-call]
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    picture.rotate(frame.rotation, expand=True).save(file, "PNG", compress_level=1)  # phones film sideways
    return file.getvalue()
