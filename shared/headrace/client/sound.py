"""Sound as the client takes and returns it: a file, its bytes, or float samples."""

import base64
import io
import math
import os
import sys
import wave
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from headrace.media import SpeechFormat

_FULL_SCALE = 32767


@dataclass(frozen=True)
class Sound:
    """A recording or spoken text. `data` is a whole file of this format; pcm is bare 16-bit samples."""

    data: bytes = field(repr=False)
    format: SpeechFormat
    sample_rate: int
    channels: int = 1

    @classmethod
    def from_samples(cls, samples: Iterable[float], sample_rate: int, channels: int = 1) -> Self:
        """Make a WAV sound from floats between -1 and 1. Several channels are interleaved."""
        try:
            floats = array("d", samples)
        except TypeError:
            raise ValueError("samples must be one row of floats; flatten several channels, frame by frame") from None
        if wrong := next((it for it in floats if not math.isfinite(it) or abs(it) > 2), None):
            raise ValueError(f"samples must lie between -1 and 1, but one is {wrong}; divide 16-bit ones by 32768")
        if sample_rate < 1 or channels < 1 or len(floats) % channels:
            raise ValueError(f"{len(floats)} samples cannot be {channels} channels at {sample_rate} a second")
        whole = array("h", (round(max(-1, min(it, 1)) * _FULL_SCALE) for it in floats))
        return cls(_wav(whole.tobytes(), sample_rate, channels), "wav", sample_rate, channels)

    @property
    def samples(self) -> "array[float]":
        """The samples, as floats between -1 and 1; `numpy.asarray` takes them without a copy."""
        if self.format not in ("wav", "pcm"):
            raise ValueError(f"the client does not decode {self.format}; ask for wav or pcm")
        with wave.open(io.BytesIO(self.as_file())) as file:
            return array("f", (it / 32768 for it in array("h", file.readframes(file.getnframes()))))

    def as_file(self) -> bytes:
        """Return the sound as a file. Bare samples get a WAV header, since nothing else would say their rate."""
        if self.format != "pcm":
            return self.data
        whole = array("h", self.data)
        if sys.byteorder == "big":
            whole.byteswap()
        return _wav(whole.tobytes(), self.sample_rate, self.channels)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).expanduser().write_bytes(self.data)


def read_sound(choice: Mapping[str, Any]) -> Sound | None:
    audio = (choice.get("message") or choice.get("delta") or choice).get("audio")
    if not audio:
        return None
    return Sound(base64.b64decode(audio["data"]), audio["format"], audio["sample_rate"], audio["channels"])


def _wav(samples: bytes, rate: int, channels: int) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples)
    return file.getvalue()
