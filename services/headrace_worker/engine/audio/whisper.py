"""The transcribing engine. A generation is one stretch of up to 30 seconds, and a window of them decodes together."""

import asyncio
import itertools
import logging
import queue
import threading
import time
from collections import Counter
from typing import Any, Final

import torch
from transformers import AutoConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from headrace.messages import Card, Chunk, Finish, Vocabulary
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.audio.network import KVCache, Network
from headrace_worker.engine.audio.rules import Rules
from headrace_worker.engine.backends.torch.pretrained import load_weights
from headrace_worker.engine.disk_cache import default_cache_dir
from headrace_worker.engine.interface import (
    BATCH_SIZE,
    EngineConfig,
    EngineError,
    Generation,
    Inbox,
    LoadError,
    one_line,
    post,
)
from headrace_worker.engine.loading.host import detect_device, usable_cores
from headrace_worker.engine.loading.locate import locate

log = logging.getLogger(__name__)

_WINDOW = 8  # stretches; each holds 18 MB with whisper-tiny, and 490 MB with whisper-large in float32


class _Stretch:
    """One stretch of sound being transcribed. Its tokens come as one chunk, since the task can use none sooner."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.made = list(generation.choices[0])
        self.chunk = Chunk()
        self.over = False
        self.inbox = Inbox(lambda _: setattr(self, "over", True))
        self._loop = asyncio.get_running_loop()

    def end(self, error: Exception | None = None) -> None:
        self.over = True
        post(self._loop, self.inbox.deliver, [] if error else [self.chunk], error or StopAsyncIteration())


class WhisperEngine:
    capabilities: Final = ("transcribe",)
    connector = None
    batch_size = BATCH_SIZE

    def __init__(self, card: Card, tokenizer: Tokenizer, network: Network, rules: Rules, threads: int) -> None:
        self.card, self.tokenizer = card, tokenizer
        self._network, self._rules = network, rules
        self._waiting: queue.PriorityQueue[tuple[int, int, _Stretch | None]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._window: dict[_Stretch, KVCache] = {}
        self._steps = self._stretches = self._widest = self._failures = 0
        self._steps_by_size: Counter[int] = Counter()
        self._busy_seconds = 0.0
        self._idle = True
        self._thread = threading.Thread(target=self._run, args=(threads,), name="whisper", daemon=True)
        self._thread.start()

    def generate(self, generation: Generation) -> Inbox:
        self._waiting.put((generation.priority, next(self._arrivals), stretch := _Stretch(generation)))
        return stretch.inbox

    def kv_cache_full(self, priority: int) -> bool:
        return self._waiting.qsize() >= _WINDOW

    def progress(self) -> int | None:
        return None if self._idle else self._steps + self._stretches

    def figures(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "stretches": self._stretches,
            "widest_window": self._widest,
            "sequences": len(self._window),
            "failed_steps": self._failures,
            "busy_seconds": round(self._busy_seconds, 3),
            "steps_by_size": dict(self._steps_by_size),
        }

    def close(self) -> None:
        self._waiting.put((-1, 0, None))
        self._thread.join()

    @torch.inference_mode()
    def _run(self, threads: int) -> None:
        """The engine's thread. Whatever waits is encoded first, so that it shares the steps that follow."""
        torch.set_num_threads(threads)
        while True:
            self._window = {stretch: it for stretch, it in self._window.items() if not stretch.over}
            concerned, began = list(self._window), time.perf_counter()
            try:
                if self._window and (len(self._window) == _WINDOW or self._waiting.empty()):
                    self._step()
                    continue
                self._idle = not self._window
                *_, stretch = self._waiting.get()
                self._idle, began = False, time.perf_counter()
                if stretch is None:
                    return
                if not stretch.over:
                    concerned = [stretch]
                    self._window[stretch] = self._network.encode(stretch.generation.attachments[0].data)
                    self._stretches += 1
            except Exception as error:
                self._failures += 1
                log.error("Whisper failed with %s", type(error).__name__)
                for each in concerned:
                    each.end(EngineError(f"the speech model failed: {one_line(error)}"))
            finally:
                self._busy_seconds += time.perf_counter() - began

    def _step(self) -> None:
        unread = [[*it.generation.prompt, *it.made][memory.length :] for it, memory in self._window.items()]
        logits = self._network.step(list(self._window.values()), unread).numpy()
        self._steps, self._widest = self._steps + 1, max(self._widest, len(unread))
        self._steps_by_size[len(unread)] += 1
        for stretch, row in zip(self._window, logits, strict=True):
            sampling = stretch.generation.sampling
            chosen = self._rules.choose(row, stretch.made, sampling, stretch.generation.call)
            stretch.made.append(chosen.token)
            full = len(stretch.made) >= sampling.max_tokens
            finish: Finish | None = "stop" if chosen.token == self._rules.end else "length" if full else None
            stretch.chunk.extend(Chunk(tokens=[chosen.token], texts=[""], logprobs=[chosen], finish=finish))
            if finish:
                stretch.end()


def load_whisper(config: EngineConfig) -> WhisperEngine:
    checkpoint = locate(config.model, None, config.cache_dir or default_cache_dir())
    device = torch.device(detect_device() if config.device == "auto" else config.device)
    try:
        if (kind := AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False).model_type) != "whisper":
            raise LoadError(f"it is a {kind} model, and --speech-model takes Whisper, such as openai/whisper-small")
        model = load_weights(WhisperForConditionalGeneration, checkpoint, device)
        network = Network(model.to(device).eval(), WhisperFeatureExtractor.from_pretrained(checkpoint.folder))
        tokenizer = Tokenizer(Vocabulary(tokenizer_json=(checkpoint.folder / "tokenizer.json").read_text("utf-8")))
        rules = Rules(model.generation_config, no_speech=model.generation_config.no_timestamps_token_id - 1)
    except Exception as error:
        raise LoadError(f"cannot load {checkpoint.name}: {one_line(error)}") from error
    codes = [name.strip("<|>") for name in rules.languages] or ["en"]
    card = Card(
        model=config.model,
        revision=checkpoint.revision,
        context=model.config.max_target_positions,
        vocab_size=model.config.vocab_size,
        eos_tokens=(rules.end,),
        tokenizer=tokenizer.digest,
        engine="whisper",
        kind="transcription",
        languages={code: LANGUAGES.get(code, code) for code in codes},
    )
    return WhisperEngine(card, tokenizer, network, rules, config.threads or usable_cores())
