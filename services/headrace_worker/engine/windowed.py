"""The core for any model that transformers can run: it pads waiting sequences into one `generate` call.

Our sampler chooses every token and `generate` is made to follow, so rows with any sampling settings share a call.
"""

import inspect
import logging
import time
from collections import abc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from headrace.media import HEARING_RATE
from headrace.messages import Card
from headrace_worker.engine.backends.parity import disagreement, sample_sequences
from headrace_worker.engine.backends.torch.device import release_memory
from headrace_worker.engine.interface import Attachment
from headrace_worker.engine.loop import Command, EngineCore
from headrace_worker.engine.media.embedder import tiles_of
from headrace_worker.engine.media.processor import load_processor
from headrace_worker.engine.sampling.draw import Floats, choose, logprob_of
from headrace_worker.engine.sequence import Sequence, SequenceGroup

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 1024  # prompt positions whose logits are held together
_FREE_PADDING = 128  # tokens a row; beyond that, padding may be at most half of a batch
_MOST_PROMPT_TOKENS = 16384  # in a batch, since `generate` holds the activations of them all at once
_HEADROOM = 64  # tokens that every row of a batch has room to add
_TURN, _TURNS = 16, 16  # steps in a turn, and turns in a round; each lower priority has one turn of a round

# Takes one step's logits, and returns each row's next token, or None to end the call.
_Chooser = Callable[[Floats], list[int] | None]


class Processed:
    """Prepares pictures and sound with the model's own processor."""

    def __init__(self, folder: Path, card: Card, *, trust_remote_code: bool) -> None:
        self._vision, self._audio_config = card.vision, card.audio
        self._processor = load_processor(folder, trust_remote_code=trust_remote_code)

    def __call__(self, rows: abc.Sequence[abc.Sequence[Attachment]], tokens: Tensor) -> dict[str, Any]:
        """What `generate` needs beside the tokens, given each row's files. A row with sound comes alone."""
        vision, texts = self._vision, [""] * len(rows)
        given: dict[str, Any] = {}
        pictures = [[it for it in row if it.media.kind == "image"] for row in rows]
        if vision and any(pictures):
            given["images"] = [[tile for it in row for tile in tiles_of(vision, it)] for row in pictures]
            given |= {"do_resize": False, "do_image_splitting": False} if vision.tiling else {}
            texts = [vision.placeholder * len(row) for row in given["images"]]
        sounds = [np.frombuffer(it.data, "<i2") / np.float32(32768) for it in rows[0] if it.media.kind == "audio"]
        if self._audio_config and sounds:
            given |= {"audio": sounds, "sampling_rate": HEARING_RATE}
            texts[0] += self._audio_config.placeholder * len(sounds)
        inputs = self._processor(text=texts, padding=True, return_tensors="pt", **given)
        # Some models want their pictures' tokens marked, and ours differ from those of the text just made up.
        marks = (tokens == (vision.token if vision else -1)).long()
        return {
            name: marks if name.endswith("token_type_ids") else value
            for name, value in inputs.to(tokens.device).items()
            if name not in ("input_ids", "attention_mask")
        }


class WindowedCore(EngineCore):
    def __init__(
        self, card: Card, decoder: Any, room: int, media: Processed | None = None, batch_pictures: bool = False
    ) -> None:
        """`room` is how many tokens, padding included, one call may hold."""
        super().__init__()
        self._media, self._batch_pictures = media, batch_pictures
        decoder.generation_config = GenerationConfig()  # the checkpoint's own penalties must not reach our logits
        self._decoder = decoder
        self._context, self._room = card.context, room
        self._queue: list[SequenceGroup] = []
        self._layers_run = 0
        for layers in decoder.modules():
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_hook(self._count_layer)
        self._pads = self._ignores_padding(card.vocab_size)
        if not self._pads:
            log.warning("padding changes the logits of %s, so only prompts of equal length share a batch", card.model)

    def add(self, group: SequenceGroup) -> None:
        self._queue.append(group)

    def remove(self, group: SequenceGroup) -> None:
        self._queue.remove(group)

    def reset(self) -> None:
        self._queue.clear()
        release_memory(self._decoder.device)

    def progress(self) -> int:
        return self.counts["steps"] + self._layers_run

    def figures(self) -> dict[str, Any]:
        return super().figures() | {"sequences": sum(group.unfinished for group in list(self._queue))}

    def step(self, exchange: Command) -> bool:
        """Run one `generate` call, until its rows have finished or it is another priority's turn."""
        batch = self._next_batch()
        for group in dict.fromkeys(sequence.group for sequence in batch):
            self._score_prompt(group, exchange)
        batch = [sequence for sequence in batch if not sequence.finished]
        if not batch:
            return True
        rows = [list(sequence.tokens) for sequence in batch]
        began = time.perf_counter()
        self.counts["computed_tokens"] += sum(map(len, rows)) - len(rows)  # each row's last counts with its step

        def next_tokens(logits: Floats) -> list[int] | None:
            nonlocal began
            going = sum(not sequence.finished for sequence in batch)
            for sequence, row in zip(batch, logits, strict=True):
                if not sequence.finished and (draw := sequence.next_draw()):
                    sequence.append(*choose(row, draw))
            self.counts.update(computed_tokens=going, tokens=going)
            self.count_step(going, time.perf_counter() - began)
            began = time.perf_counter()
            exchange()
            if self._whose_turn() != batch[0].priority or all(sequence.finished for sequence in batch):
                return None
            return [0 if sequence.finished else sequence.tokens[-1] for sequence in batch]

        self.counts["batches"] += 1
        # Finished rows grow with the others, so the call ends before the longest outgrows the context or the
        # memory. Whoever is left goes on in the next call.
        widest = min(self._context, self._room // len(rows))
        self._generate(rows, max(widest - max(map(len, rows)), 1), next_tokens, [*map(_files, batch)])
        return True

    def _whose_turn(self) -> int | None:
        priorities = sorted({group.generation.priority for group in self._queue})
        turn = self.counts["steps"] // _TURN % _TURNS
        return priorities[turn if turn < len(priorities) else 0] if priorities else None

    def _next_batch(self) -> list[Sequence]:
        """The oldest sequence of the priority whose turn it is, and those after it that are near enough in length."""
        batch: list[Sequence] = []
        width = tokens = 0
        priority = self._whose_turn()
        for group in self._queue:
            for sequence in group.live if group.generation.priority == priority else ():
                length = len(sequence.tokens)
                rows, wider = len(batch) + 1, max(width, length)
                padding = rows * wider - tokens - length
                most_padding = max(rows * _FREE_PADDING, tokens + length) if self._pads else 0
                fits = rows * wider <= _MOST_PROMPT_TOKENS and rows * (wider + _HEADROOM) <= self._room
                if not batch or (fits and padding <= most_padding and self._mix(batch[0], sequence)):
                    batch.append(sequence)
                    width, tokens = wider, tokens + length
        return batch

    def _mix(self, first: Sequence, other: Sequence) -> bool:
        """Whether two sequences may share a batch.

        Sound goes alone, and few processors mix pictures with plain text.
        """
        kinds = [{it.media.kind for it in _files(sequence)} for sequence in (first, other)]
        return not any(kinds) or (kinds == [{"image"}, {"image"}] and self._batch_pictures)

    @torch.inference_mode()
    def _score_prompt(self, group: SequenceGroup, exchange: Command) -> None:
        """Get the prompt's logprobs. Each part starts from the first token, since not every cache can be continued."""
        prompt = group.generation.prompt
        selects = "logits_to_keep" in inspect.signature(self._decoder.forward).parameters
        while group.unfinished and (start := group.unscored) is not None:
            end = min(start + _SCORED_AT_ONCE, len(prompt) - 1)
            tokens = torch.tensor([prompt[:end]], device=self._decoder.device)
            selection = {"logits_to_keep": end - start} if selects else {}
            logits = self._decoder(input_ids=tokens, use_cache=False, **selection).logits[0, start - end :]
            for position, row in enumerate(logits.float().cpu().numpy(), start):
                group.prompt_logprobs.append(
                    logprob_of(prompt[position + 1], row, group.generation.sampling.logprobs or 0)
                )
            exchange()

    @torch.inference_mode()
    def _generate(
        self,
        rows: list[list[int]],
        most_steps: int,
        next_tokens: _Chooser,
        files: abc.Sequence[abc.Sequence[Attachment]] = (),
    ) -> None:
        width, device = max(map(len, rows)), self._decoder.device
        tokens = torch.tensor([[0] * (width - len(row)) + list(row) for row in rows], device=device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        ended = False

        def force(_: Tensor, logits: Tensor) -> Tensor:
            nonlocal ended
            chosen = None if ended else next_tokens(logits.float().cpu().numpy())
            if chosen is None:
                ended = True
                return logits
            return torch.zeros_like(logits).scatter_(1, torch.tensor(chosen, device=device)[:, None], 1.0)

        def stop(*_: Any, **__: Any) -> Tensor:
            return torch.full((len(rows),), ended, device=device)

        self._decoder.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=most_steps,
            do_sample=False,
            logits_processor=[force],
            stopping_criteria=[stop],
            **(self._media(files, tokens) if self._media and any(files) else {}),
        )

    def _ignores_padding(self, vocab_size: int) -> bool:
        """Test whether padding leaves the logits alone: some models read it, or count it in their positions."""
        longer, shorter, _ = sample_sequences(vocab_size)
        seen: list[Floats] = []
        for rows in ([shorter[:2]], [shorter[:2], longer]):
            self._generate(rows, 1, lambda logits: seen.append(logits[:1].copy()))
        return disagreement(seen[1], seen[0]) < (0.01 if self._decoder.dtype == torch.float32 else 0.5)

    def _count_layer(self, *_: object) -> None:
        self._layers_run += 1


def token_bytes(decoder: Any) -> int:
    """An estimate of the cache that one token takes."""
    config = decoder.config.get_text_config(decoder=True)
    hidden = decoder.get_input_embeddings().embedding_dim
    heads = getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", 0) or hidden // heads
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_dim
    return int(2 * getattr(config, "num_hidden_layers", 1) * width * decoder.dtype.itemsize)


def _files(sequence: Sequence) -> abc.Sequence[Attachment]:
    return sequence.group.generation.attachments
