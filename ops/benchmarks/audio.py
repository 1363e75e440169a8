"""Short recordings at once on a running stack, against one by one: on that stack, and with plain transformers.

headrace serve --speech-model openai/whisper-tiny --voice-model en_US-ljspeech-medium
python ops/benchmarks/audio.py --model openai/whisper-tiny
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from headrace import Client, Sound
from headrace.media import HEARING_RATE
from headrace.media.sound import decode_sound

SENTENCES = (
    "The train to the coast leaves early in the morning, so please do not be late.",
    "She put the letter on the kitchen table and went out to work in the garden.",
    "We need more paper for the printer before the meeting starts this afternoon.",
    "My brother lives in a small house near the river, with two dogs and a cat.",
    "It rained all night, and the road to the village was closed for several hours.",
    "Could you tell me how long it takes to walk from here to the public library?",
    "The children were playing football in the park until it became too dark to see.",
    "Thank you for calling, and please leave your name and number after the tone.",
)


def with_transformers(name: str, language: str | None) -> Callable[[Sound], str]:
    processor, model = WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)

    @torch.inference_mode()
    def transcribe(sound: Sound) -> str:
        wave = np.frombuffer(decode_sound(sound.data, 30), "<i2").astype(np.float32) / 32768
        features = processor(wave, sampling_rate=HEARING_RATE, return_tensors="pt").input_features
        tokens = model.generate(features, language=language, return_timestamps=True)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()

    return transcribe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="en", help="Empty to have it detected, which transformers does apart.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    plain = with_transformers(options.model, options.language or None)

    with Client(options.url) as client, ThreadPoolExecutor(len(SENTENCES)) as pool:
        start = time.perf_counter()
        sounds = [client.speak(sentence) for sentence in SENTENCES]
        report = {"speaking_seconds": time.perf_counter() - start}
        report["spoken_seconds"] = sum(len(sound.samples) / sound.sample_rate for sound in sounds)

        def served(sound: Sound) -> str:
            return client.transcribe(sound, model=options.model, language=options.language).text

        plain(sounds[0]), served(sounds[0])
        ways = {"at_once": (pool.map, served), "one_by_one": (map, served), "transformers": (map, plain)}
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        texts = {}
        for _ in range(options.rounds):
            for name, (each, transcribe) in ways.items():
                start = time.perf_counter()
                texts[name] = list(each(transcribe, sounds))
                seconds[name].append(time.perf_counter() - start)
    report |= {f"{name}_seconds": statistics.median(times) for name, times in seconds.items()}
    report["same_as_transformers"] = sum(map(str.__eq__, texts["at_once"], texts["transformers"]))
    report["same_as_alone"] = sum(map(str.__eq__, texts["at_once"], texts["one_by_one"]))
    print(json.dumps({name: round(value, 2) for name, value in report.items()}))


if __name__ == "__main__":
    main()
