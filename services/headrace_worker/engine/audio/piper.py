"""The speaking engine: Piper's voices, on ONNX Runtime. Jobs take turns, a sentence at a time."""

import asyncio
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Final, TypeVar

import huggingface_hub
import numpy as np
import onnxruntime
import tokenizers
from piper import PiperConfig, PiperVoice, SynthesisConfig

from headrace.messages import Card, Vocabulary
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.disk_cache import digest_of, file_digest
from headrace_worker.engine.interface import BATCH_SIZE, EngineConfig, EngineError, LoadError, one_line
from headrace_worker.engine.loading.host import usable_cores

T = TypeVar("T")

_REPOSITORY = "rhasspy/piper-voices"
_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-([^-/]+)-(x_low|low|medium|high)")
_LONGEST = 400  # phonemes in one pass, whose memory grows with their square
_PAUSE_SECONDS = 0.2
_PEAK = 0.9 * 32767  # resampling overshoots a little
# Piper's noise takes no seed. Without it, a job that is run again says the same.
_NO_NOISE = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)


class PiperEngine:
    capabilities: Final = ("speak",)
    connector = None
    batch_size = BATCH_SIZE

    def __init__(self, card: Card, tokenizer: Tokenizer, voices: dict[str, PiperVoice]) -> None:
        self.card, self.tokenizer = card, tokenizer
        self._voices = voices
        self._thread = ThreadPoolExecutor(1, "piper")
        self._waiting = self._steps = 0

    async def speak(self, text: str, voice: str) -> tuple[bytes, int]:
        if (speaker := self._voices.get(voice)) is None:
            raise EngineError(f"this worker has no voice {voice}")
        # Piper would read what stands in double brackets as phonemes, and eSpeak would stop at a NUL.
        sentences = await self._in_turn(partial(speaker.phonemize, re.sub(r"\[(?=\[)|\x00", " ", text)))
        rate = speaker.config.sample_rate
        spoken = [await self._in_turn(partial(_say, speaker, part)) for it in sentences for part in _parts(it)]
        pause = bytes(2 * round(_PAUSE_SECONDS * rate))
        return pause + pause.join(spoken), rate  # a voice sets in at once, and a listener would miss its first word

    def kv_cache_full(self, priority: int) -> bool:
        return False

    def progress(self) -> int | None:
        return self._steps if self._waiting else None

    def figures(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _in_turn(self, work: Callable[[], T]) -> T:
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        finally:
            self._waiting, self._steps = self._waiting - 1, self._steps + 1


def _parts(phonemes: list[str]) -> Iterator[list[str]]:
    """Cut a long sentence at a comma, or else between words, as late as possible."""
    while len(phonemes) > _LONGEST:
        cut = max(range(_LONGEST // 2, _LONGEST), key=lambda at: (phonemes[at] in ",;:", phonemes[at] == " ", at)) + 1
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    if any(phoneme.isalpha() for phoneme in phonemes):
        yield phonemes


def _say(speaker: PiperVoice, phonemes: list[str]) -> bytes:
    wave = np.asarray(speaker.phoneme_ids_to_audio(speaker.phonemes_to_ids(phonemes), _NO_NOISE))
    return bytes((wave * (_PEAK / max(np.abs(wave).max(), 0.01))).astype("<i2").tobytes())


def load_piper(config: EngineConfig) -> PiperEngine:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = config.threads or usable_cores()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the cores are other workers' too
    voices, digests = {}, []
    for name in filter(None, map(str.strip, config.model.split(","))):
        try:
            weights, description = _file(name, ""), _file(name, ".json")
            session = onnxruntime.InferenceSession(str(weights), options, providers=["CPUExecutionProvider"])
            voices[weights.stem] = PiperVoice(session, PiperConfig.from_dict(json.loads(description.read_bytes())))
        except Exception as error:
            raise LoadError(f"cannot load the voice {name}: {one_line(error)}") from error
        digests += [file_digest(weights), file_digest(description)]
    if not voices:
        raise LoadError("--voice-model names no voice; try en_US-ljspeech-medium")
    tokenizer = Tokenizer(Vocabulary(tokenizer_json=tokenizers.Tokenizer(tokenizers.models.BPE()).to_str()))  # empty
    card = Card(
        model=",".join(voices),
        revision=digest_of(digests),
        context=0,
        vocab_size=0,
        eos_tokens=(),
        tokenizer=tokenizer.digest,
        engine="piper",
        kind="speech",
        voices=tuple(voices),
    )
    return PiperEngine(card, tokenizer, voices)


def _file(name: str, suffix: str) -> Path:
    """Find or download one of a voice's files.

    A cached copy is used without asking the hub, so that a restart needs no network and keeps its voice.
    """
    if name.endswith(".onnx"):
        return Path(name + suffix).expanduser()
    if (match := _NAME.fullmatch(name)) is None:
        raise LoadError("--voice-model takes an .onnx file, or a name such as en_US-ljspeech-medium")
    path = f"{match[2]}/{match[1]}/{match[3]}/{match[4]}/{name}.onnx{suffix}"
    cached = huggingface_hub.try_to_load_from_cache(_REPOSITORY, path)
    try:
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(_REPOSITORY, path))
    except huggingface_hub.errors.EntryNotFoundError as error:
        raise LoadError(f"Hugging Face did not supply it from {_REPOSITORY}; check the name and the network") from error
