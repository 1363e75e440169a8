"""The transcribing engine. A generation is one stretch of up to 30 seconds, and a window of them decodes together."""

import asyncio
import itertools
import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from headrace.media import HEARING_RATE
from headrace.messages import Card, Chunk, Finish, Logprob, Sampling, Vocabulary
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.backends.torch.pretrained import load_weights
from headrace_worker.engine.interface import EngineConfig, EngineError, Generation, Inbox, LoadError, one_line, post
from headrace_worker.engine.loading.checkpoint import default_cache_dir, locate
from headrace_worker.engine.loading.host import detect_device, usable_cores
from headrace_worker.engine.sampling.draw import Floats

log = logging.getLogger(__name__)

_WINDOW = 8  # stretches; each holds 18 MB with whisper-tiny, and 490 MB with whisper-large in float32

_Pair = tuple[Tensor, Tensor]  # a layer's keys and values, as [1, heads, positions, width]

_LATEST_START = 50  # time stamps, or one second


@dataclass
class KVCache:
    """The keys and values that the decoder attends to for one stretch of sound: the encoder's, and its own."""

    cross: list[_Pair]
    decoded: dict[int, _Pair] = field(default_factory=dict)  # by layer
    length: int = 0


class Network:
    """Whisper's forward pass, on transformers' own modules. Linear layers take a whole window's tokens at once."""

    def __init__(self, model: Any, features: Any) -> None:
        self._model, self._features, self._decoder = model, features, model.model.decoder
        self._heads: int = model.config.decoder_attention_heads

    def encode(self, samples: bytes) -> KVCache:
        wave = np.frombuffer(samples, "<i2").astype(np.float32) / 32768
        spectrum = self._features(wave, sampling_rate=HEARING_RATE, return_tensors="pt").input_features
        hidden = self._model.model.encoder(spectrum.to(self._model.device, self._model.dtype)).last_hidden_state[0]
        attentions = (layer.encoder_attn for layer in self._decoder.layers)
        return KVCache([(self._split(it.k_proj(hidden)), self._split(it.v_proj(hidden))) for it in attentions])

    def step(self, caches: list[KVCache], tokens: list[list[int]]) -> Tensor:
        """Run the decoder, and return each row's next logits. Only a row's first step may have several tokens."""
        decoder, device = self._decoder, self._model.device
        sizes = [len(row) for row in tokens]
        positions = [cache.length + at for cache, size in zip(caches, sizes, strict=True) for at in range(size)]
        hidden = decoder.embed_tokens(torch.tensor([token for row in tokens for token in row], device=device))
        hidden = hidden + decoder.embed_positions.weight[positions]
        for number, layer in enumerate(decoder.layers):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            new = zip(caches, own.k_proj(normed).split(sizes), own.v_proj(normed).split(sizes), strict=True)
            decoded = [self._append(cache, number, keys, values) for cache, keys, values in new]
            hidden = hidden + self._attend(own, normed, sizes, decoded, causal=True)
            cross = [cache.cross[number] for cache in caches]
            normed = layer.encoder_attn_layer_norm(hidden)
            hidden = hidden + self._attend(layer.encoder_attn, normed, sizes, cross, causal=False)
            hidden = hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        for cache, size in zip(caches, sizes, strict=True):
            cache.length += size
        last = decoder.layer_norm(hidden[[end - 1 for end in accumulate(sizes)]])
        logits: Tensor = self._model.proj_out(last)
        return logits.float().cpu()

    def _append(self, cache: KVCache, layer: int, keys: Tensor, values: Tensor) -> _Pair:
        pair = self._split(keys), self._split(values)
        if old := cache.decoded.get(layer):
            pair = torch.cat([old[0], pair[0]], 2), torch.cat([old[1], pair[1]], 2)
        cache.decoded[layer] = pair
        return pair

    def _attend(self, attention: Any, normed: Tensor, sizes: list[int], pairs: list[_Pair], causal: bool) -> Tensor:
        rows = [
            scaled_dot_product_attention(self._split(queries), *pair, is_causal=causal and len(queries) > 1)
            for queries, pair in zip(attention.q_proj(normed).split(sizes), pairs, strict=True)
        ]
        out: Tensor = attention.out_proj(torch.cat(rows, 2)[0].transpose(0, 1).flatten(1))
        return out

    def _split(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), self._heads, -1).transpose(0, 1)[None].contiguous()


class Rules:
    """Chooses what follows start-of-transcript: the language, the task, and then text between rising time stamps."""

    def __init__(self, config: Any, no_speech: int) -> None:
        self.end: int = config.eos_token_id
        self.languages: dict[str, int] = config.lang_to_id if getattr(config, "is_multilingual", False) else {}
        self._task = config.task_to_id["transcribe"] if self.languages else None
        self._zero: int = config.no_timestamps_token_id + 1
        self._no_speech = no_speech
        self._banned = list(config.suppress_tokens or ())

    def choose(self, logits: Floats, made: Sequence[int], sampling: Sampling, call: int) -> Logprob:
        """Choose the next token. `sampling.allowed` may limit the language.

        The first token's only alternative carries the logprob that nobody speaks.
        """
        top = [] if made else [(self._no_speech, float(logits[self._no_speech] - _log_sum(logits)))]
        if self.languages and not made:
            return Logprob(max(sampling.allowed or self.languages.values(), key=lambda it: logits[it]), 0.0, top)
        if self._task and len(made) == 1:
            return Logprob(self._task, 0.0, top)
        self._restrict(logits, made[2:] if self.languages else made)
        scores = logits
        if sampling.temperature:
            noise = np.random.default_rng([sampling.seed, call, len(made)]).gumbel(size=len(logits))
            scores = (logits + sampling.temperature * noise).astype(np.float32)
        token = int(scores.argmax())
        return Logprob(token, float(logits[token] - _log_sum(logits)), top)

    def _restrict(self, logits: Floats, made: Sequence[int]) -> None:
        zero = self._zero
        logits[self._banned] = logits[self.end + 1 : zero] = -np.inf
        if not made:
            logits[:zero] = logits[zero + _LATEST_START + 1 :] = -np.inf
            return
        latest = max(made)
        if made[-1] < zero:  # within a segment, which must have some length
            logits[zero : latest + 1] = -np.inf
        elif len(made) == 1 or made[-2] >= zero:  # a segment has begun
            logits[zero:] = -np.inf
        else:  # one has ended, so the next begins or all ends
            logits[: self.end] = logits[zero:latest] = -np.inf
        # A time stamp's probability is spread over many neighbouring ones, so they count together.
        if np.isfinite(logits[zero:]).any() and _log_sum(logits[zero:]) > logits[:zero].max():
            logits[:zero] = -np.inf


def _log_sum(logits: Floats) -> float:
    most = logits.max()
    return float(most + np.log(np.exp(logits - most).sum()))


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
