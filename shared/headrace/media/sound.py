"""Decodes recordings to the one form that is stored, and encodes speech in the formats that clients ask for."""

import io
from collections.abc import Iterator
from fractions import Fraction
from itertools import groupby
from typing import cast

import av
from av.container import InputContainer
from av.filter import Graph

from headrace.media import HEARING_RATE, SPEAKING_RATE, BadMedia, SpeechFormat, TooLarge
from headrace.media.containers import cut_short, opened

_FORMATS = "WAV, MP3, FLAC, Ogg, M4A or WebM audio"
_RATES = range(1_000, 768_001)
_MOST_CHANNELS = 16
_BAD_SHARE = 0.02  # of packets; ordinary MP3 files have one where a tag lies or where they were cut
_ENCODINGS: dict[SpeechFormat, tuple[str, str]] = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
    "wav": ("wav", "pcm_s16le"),
    "pcm": ("s16le", "pcm_s16le"),
}
_BIT_RATE = 64_000


def decode_sound(data: bytes, most_seconds: float, earlier: float = 0) -> bytes:
    """Decode to mono 16-bit samples at HEARING_RATE. These are stored, so no answer depends on a worker's FFmpeg.

    `earlier` is how much of `most_seconds` the conversation's earlier recordings have used.
    """
    with opened(data, _FORMATS) as container:  # a header's duration may be absent or false, so the packets decide
        stream, ticks, last = _stream_of(container), 0, None
        for packet in container.demux(stream):
            ticks, last = ticks + (packet.duration or 0), packet if packet.size else last
        tick, missing = float(stream.time_base or 0), (stream.duration or 0) - ticks
        _check_length(ticks * tick - 0.2, most_seconds, earlier)  # encoders pad a little
        # FLAC states its length in samples. A piece that was copied out of a longer file keeps that file's length.
        if container.format.name == "flac" and missing > 0 and not _ends_whole(data, last):
            raise cut_short(f"its last {missing * tick:.2f} seconds")
    samples = bytearray()
    with opened(data, _FORMATS) as container:
        for _, frames in groupby(_frames(container), lambda it: (it.format.name, it.layout.name, it.sample_rate)):
            for frame in _resampled(frames):
                samples += bytes(frame.planes[0])[: 2 * frame.samples]
                _check_length(len(samples) / 2 / HEARING_RATE - 0.2, most_seconds, earlier)
    if not samples:
        raise BadMedia("the recording is empty or damaged: it has no samples")
    return bytes(samples)


def encode_sound(samples: bytes, rate: int, format: SpeechFormat, speed: float = 1.0) -> tuple[bytes, float]:
    """Encode mono 16-bit samples as a file at SPEAKING_RATE. Returns the file, and its length in seconds."""
    frame = av.AudioFrame("s16", "mono", len(samples) // 2)
    frame.planes[0].update(samples.ljust(frame.planes[0].buffer_size, b"\0"))
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), 0
    muxer, codec = _ENCODINGS[format]
    file, count = io.BytesIO(), 0
    with av.open(file, "w", muxer, options={"fflags": "+bitexact"}) as container:  # no random serial, no version
        stream = cast(av.AudioStream, container.add_stream(codec, SPEAKING_RATE))
        stream.layout, stream.bit_rate = "mono", _BIT_RATE
        for piece in _at_speed(frame, speed):
            piece.pts, count = count, count + piece.samples
            container.mux(stream.encode(piece))
        container.mux(stream.encode(None))
    return file.getvalue(), count / rate


def _stream_of(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise BadMedia("the file has no audio stream")
    stream = container.streams.audio[0]
    if stream.codec_context is None:
        raise BadMedia(f"the recording's codec is not supported; send {_FORMATS}")
    return stream


def _ends_whole(data: bytes, last: "av.Packet[av.AudioStream] | None") -> bool:
    if last is None or not data.endswith(bytes(last)):
        return False
    try:
        return bool(last.decode())
    except av.InvalidDataError:
        return False


def _check_length(seconds: float, most_seconds: float, earlier: float) -> None:
    if earlier + seconds > most_seconds:
        what = "the recordings up to this one last" if earlier else "the recording lasts"
        raise TooLarge(f"{what} at least {earlier + seconds:.1f} seconds", f"{most_seconds:g}", "--max-audio-seconds")


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    packets = bad = 0
    for packet in container.demux(stream := _stream_of(container)):
        packets += 1
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            bad += 1
            continue
        for frame in frames:
            if frame.sample_rate not in _RATES or frame.layout.nb_channels > _MOST_CHANNELS:
                limits = f"{_RATES[0]:,} to {_RATES[-1]:,} samples a second, in up to {_MOST_CHANNELS} channels"
                found = f"{frame.sample_rate:,} samples a second in {frame.layout.nb_channels} channels"
                raise BadMedia(f"the recording has {found}; it may have {limits}")
            yield frame
    if bad > max(1, packets * _BAD_SHARE):
        raise BadMedia(f"the recording is damaged: {bad} of its {packets} packets cannot be decoded")


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    resampler = av.AudioResampler("s16", "mono", HEARING_RATE)
    for frame in frames:
        yield from resampler.resample(frame)
    yield from resampler.resample(None)


def _at_speed(frame: av.AudioFrame, speed: float) -> Iterator[av.AudioFrame]:
    """Change the speed and keep the pitch. One filter covers only half to twice the speed, so two are chained."""
    if speed == 1:
        yield frame
        return
    graph = Graph()
    source = graph.add_abuffer(sample_rate=frame.sample_rate, format="s16", layout="mono", time_base=frame.time_base)
    halves = [graph.add("atempo", str(speed**0.5)) for _ in range(2)]
    graph.link_nodes(source, *halves, graph.add("abuffersink")).configure()
    graph.push(frame)
    graph.push(None)
    while True:
        try:
            yield cast(av.AudioFrame, graph.pull())
        except EOFError:
            return
