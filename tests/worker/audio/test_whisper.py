"""The Whisper engine and its task, in this process."""

import asyncio
from collections.abc import Iterator

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from headrace.broker.records import Lease
from headrace.lanes import Lane
from headrace.media.sound import decode_sound, encode_sound
from headrace.messages import Entry, Job, Media, Result, Sampling
from headrace_worker.engine.audio.piper import load_piper
from headrace_worker.engine.audio.whisper import WhisperEngine, load_whisper
from headrace_worker.engine.interface import Attachment, EngineConfig
from headrace_worker.journal import Journal
from headrace_worker.tasks import transcription
from headrace_worker.tasks.context import TaskContext
from rig.sounds import VOICE, WHISPER

SENTENCES = ("Good morning, everyone.", "We need more paper for the printer. Please order some today.")


@pytest.fixture(scope="module")
def engine() -> Iterator[WhisperEngine]:
    yield (engine := load_whisper(EngineConfig(WHISPER, device="cpu", threads=torch.get_num_threads())))
    engine.close()


@pytest.fixture(scope="module")
def recordings() -> list[bytes]:
    voice = load_piper(EngineConfig(VOICE))
    return [decode_sound(encode_sound(*asyncio.run(voice.speak(it, VOICE)), "wav")[0], 30) for it in SENTENCES]


async def transcribed(engine, samples: bytes, past: list[Entry], **options: str) -> tuple[Result, list[Entry]]:
    job = Job(first_choice=0, sampling=Sampling(max_tokens=0, temperature=0), options=options)
    lease = Lease("a:0", "", Lane("transcription", 1, "", "", "normal", ""), job, past, False)
    journal, files = Journal(lease, "writer", 1, lambda *_: None), [Attachment(Media(kind="audio", digest=""), samples)]
    result = await transcription.run(
        job, TaskContext(engine, journal, priority=0, salt="", speculate=False, attachments=files)
    )
    journal.seal()
    return result, journal.unwritten().entries


async def test_recordings_share_steps_and_agree_with_transformers(engine, recordings) -> None:
    hints = ("", "An office memo.")  # so the rows differ in length
    results = await asyncio.gather(
        *(transcribed(engine, *it, prompt=hint) for *it, hint in zip(recordings, ([], []), hints, strict=True))
    )
    assert engine.figures()["widest_window"] == 2

    processor, model = (
        WhisperProcessor.from_pretrained(WHISPER),
        WhisperForConditionalGeneration.from_pretrained(WHISPER),
    )
    for samples, hint, (result, _) in zip(recordings, hints, results, strict=True):
        features = processor(np.frombuffer(samples, "<i2") / 32768, sampling_rate=16_000, return_tensors="pt")
        prompt = processor.get_prompt_ids(hint, return_tensors="pt") if hint else None
        plain = model.generate(
            features.input_features, language="en", prompt_ids=prompt, return_timestamps=True, return_segments=True
        )
        ours = [(it["start"], it["tokens"]) for it in result.choices[0].details["segments"]]
        end = processor.tokenizer.eos_token_id
        assert ours == [
            (pytest.approx(float(it["start"])), [t for t in it["tokens"].tolist() if t < end])
            for it in plain["segments"][0]
        ]


async def test_after_a_crash_only_what_the_journal_lacks_is_heard_again(engine, recordings) -> None:
    samples = recordings[0].ljust(30 * 32_000, b"\0") + recordings[1]
    whole, entries = await transcribed(engine, samples, [])
    assert [entry.call for entry in entries] == [0, 1]
    first, rest = entries[1].tokens[:16], entries[1].tokens[16:]
    begun = replace(entries[1], tokens=first, texts=[""] * 16, logprobs=entries[1].logprobs[:16], finish=None)
    before = engine.figures()["stretches"]
    resumed, later = await transcribed(engine, samples, [entries[0], begun])  # the crash came within the second stretch
    assert resumed.choices[0].text == whole.choices[0].text
    assert [entry.tokens for entry in later] == [rest] != [[]]
    assert engine.figures()["stretches"] == before + 1
