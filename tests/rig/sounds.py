"""Sound files for tests."""

import io
import re

import av
import numpy as np

WHISPER, VOICE = "openai/whisper-tiny", "en_US-ljspeech-medium"


def tone(seconds: float, rate: int, pitch: float = 440) -> np.ndarray:
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def sound_file(samples: np.ndarray, rate: int, muxer: str = "wav", codec: str = "pcm_s16le") -> bytes:
    """`samples` has a row for each channel, or is one."""
    rows = np.ascontiguousarray(np.atleast_2d(samples), np.float32)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(rows)]
    frame = av.AudioFrame.from_ndarray(rows, "fltp", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file := io.BytesIO(), "w", muxer) as container:
        stream = container.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9']+", text.lower())
