"""Recordings as they are decoded, and speech as it is encoded."""

import io
from types import SimpleNamespace

import av
import numpy as np
import pytest

from headrace import Sound
from headrace.media import HEARING_RATE, SPEAKING_RATE, BadMedia, TooLarge
from headrace.media.sound import decode_sound, encode_sound
from rig.sounds import sound_file, tone


def heard(data: bytes) -> tuple[float, float]:
    """Its seconds and its pitch."""
    samples = np.frombuffer(decode_sound(data, 60), "<i2")
    seconds = len(samples) / HEARING_RATE
    return seconds, np.abs(np.fft.rfft(samples)).argmax() / seconds


def is_near(found: tuple[float, float], seconds: float) -> bool:
    return abs(found[0] - seconds) < 0.13 and abs(found[1] - 440) < 5


@pytest.mark.parametrize(
    ("muxer", "codec", "rate", "channels"),
    [
        ("wav", "pcm_s16le", 16_000, 1),
        ("wav", "pcm_u8", 11_025, 2),
        ("wav", "pcm_s24le", 96_000, 6),
        ("wav", "pcm_f32le", 44_100, 2),
        ("wav", "pcm_mulaw", 8_000, 1),
        ("mp3", "libmp3lame", 44_100, 2),
        ("flac", "flac", 22_050, 1),
        ("ogg", "libopus", 48_000, 1),
        ("ogg", "vorbis", 44_100, 2),
        ("ipod", "aac", 44_100, 2),
        ("ipod", "alac", 48_000, 1),
        ("webm", "libopus", 48_000, 2),
    ],
)
def test_ordinary_files_keep_their_length_and_pitch(muxer: str, codec: str, rate: int, channels: int) -> None:
    rows = np.zeros((channels, rate))
    rows[-1] = tone(1, rate)  # only the last channel has anything
    assert is_near(heard(sound_file(rows, rate, muxer, codec)), 1)


@pytest.mark.parametrize("stated", [0, 0x7FFFF000, 2_000_000_000, 0xFFFFFFFF, 32_000 + 44])
def test_a_wav_that_was_written_to_a_pipe_or_carelessly_has_no_true_length(stated: int) -> None:
    data = bytearray(sound_file(tone(1, 16_000), 16_000))
    at = data.index(b"data") + 4
    data[4:8] = data[at : at + 4] = stated.to_bytes(4, "little")
    assert is_near(heard(bytes(data)), 1)


def copied(data: bytes, file, muxer: str, seconds: float = 60, **options: str) -> None:
    """Its first seconds, packet by packet, as `ffmpeg -c copy` does."""
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", muxer, options=options) as target:
        stream = target.add_stream_from_template(source.streams[0])
        for packet in source.demux():
            if packet.size and packet.pts * packet.time_base < seconds:
                packet.stream = stream
                target.mux(packet)


@pytest.mark.parametrize(
    ("muxer", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("wav", "adpcm_ms", {}),
        ("flac", "flac", {}),
        ("webm", "libopus", {}),
        ("ipod", "aac", {"movflags": "faststart"}),
        ("ipod", "aac", {"movflags": "empty_moov"}),
    ],
)
def test_a_file_that_is_cut_short_is_refused(muxer: str, codec: str, options: dict[str, str], tmp_path) -> None:
    copied(sound_file(tone(4, 48_000), 48_000, muxer, codec), str(path := tmp_path / "whole"), muxer, **options)
    data = path.read_bytes()
    assert is_near(heard(data), 4)
    for percent in range(35, 96, 3):
        with pytest.raises(BadMedia, match="cut short"):
            decode_sound(data[: len(data) * percent // 100], 60)


@pytest.mark.parametrize(("muxer", "codec"), [("flac", "flac"), ("webm", "libopus"), ("wav", "pcm_s16le")])
def test_a_piece_that_was_copied_into_a_pipe_is_whole(muxer: str, codec: str) -> None:
    piece = io.BytesIO()
    copied(sound_file(tone(4, 48_000), 48_000, muxer, codec), SimpleNamespace(write=piece.write), muxer, seconds=2)
    assert is_near(heard(piece.getvalue()), 2)


def test_joined_files_may_change_their_rate() -> None:
    parts = [sound_file(tone(1, rate), rate, "adts", "aac") for rate in (48_000, 44_100)]
    assert 1.9 < heard(b"".join(parts))[0] < 2.2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "damaged, or is not WAV"),
        (b"not a recording", "damaged, or is not WAV"),
        (Sound.from_samples([], 16_000).data, "no samples"),
        (sound_file(tone(1, 16_000), 16_000, "ipod", "aac")[:2000], "damaged"),
        (sound_file(tone(1, 100), 100), "100 samples a second"),
    ],
    ids=["empty", "text", "header", "cut", "slow"],
)
def test_a_bad_file_is_refused_with_the_cause(data: bytes, cause: str) -> None:
    with pytest.raises(BadMedia, match=cause):
        decode_sound(data, 60)


def test_a_playlist_does_not_get_a_local_file_read(tmp_path) -> None:
    (tmp_path / "own.wav").write_bytes(sound_file(tone(1, 16_000), 16_000))
    with pytest.raises(BadMedia):
        decode_sound(f"ffconcat version 1.0\nfile {tmp_path}/own.wav\n".encode(), 60)


def test_the_length_is_checked_before_decoding(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delattr("headrace.media.sound._frames")
    with pytest.raises(TooLarge, match="--max-audio-seconds"):
        decode_sound(sound_file(np.zeros(80_000), 8_000, "flac", "flac"), 5)
    with pytest.raises(TooLarge, match="the recordings up to this one"):
        decode_sound(sound_file(np.zeros(24_000), 8_000, "flac", "flac"), 5, earlier=3)


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac", "wav", "pcm"])
def test_speech_decodes_in_each_format_and_is_the_same_each_time(format) -> None:
    samples = (tone(1, 22_050) * 32767).astype("<i2").tobytes()
    data, seconds = encode_sound(samples, 22_050, format)
    assert seconds == 1
    assert is_near(heard(Sound(data, format, SPEAKING_RATE).as_file()), 1)
    assert encode_sound(samples, 22_050, format)[0] == data


@pytest.mark.parametrize("speed", [0.25, 1.5, 4])
def test_speed_changes_the_length_and_not_the_pitch(speed: float) -> None:
    data, seconds = encode_sound((tone(2, 22_050) * 32767).astype("<i2").tobytes(), 22_050, "wav", speed)
    assert seconds == pytest.approx(2 / speed, rel=0.06)
    assert is_near(heard(data), seconds)


def test_the_client_turns_floats_into_a_file_and_back() -> None:
    sound = Sound.from_samples(tone(1, 8_000), 8_000)
    assert is_near(heard(sound.data), 1)
    assert np.allclose(sound.samples, tone(1, 8_000), atol=1e-4)
    with pytest.raises(ValueError, match="divide 16-bit ones"):
        Sound.from_samples([0, 12_000], 8_000)
    with pytest.raises(ValueError, match="one row"):
        Sound.from_samples(np.zeros((4, 2)), 8_000)
