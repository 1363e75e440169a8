"""The engine for any model that transformers can run: it pads waiting sequences into one `generate` call.

Our sampler chooses every token and `generate` is made to follow, so rows with any sampling settings share a call.
"""

import inspect
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from headrace.messages import Card
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.backends.parity import disagreement, sample_sequences
from headrace_worker.engine.backends.torch.device import release_memory
from headrace_worker.engine.interface import Attachment
from headrace_worker.engine.loop import ThreadedEngine
from headrace_worker.engine.sampling.draw import Floats
from headrace_worker.engine.sequence import Branch, Run

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 1024  # prompt positions whose logits are held together
_FREE_PADDING = 128  # tokens a row; beyond that, padding may be at most half of a batch
_MOST_PROMPT_TOKENS = 16384  # in a batch, since `generate` holds the activations of them all at once
_HEADROOM = 64  # tokens that every row of a batch has room to add
_TURN, _TURNS = 16, 16  # steps in a turn, and turns in a round; each lower priority has one turn of a round

# Takes one step's logits, and returns each row's next token, or None to end the call.
_Chooser = Callable[[Floats], list[int] | None]
# Takes each row's files and the padded tokens, and returns more arguments for `generate`.
_Media = Callable[[Sequence[Sequence[Attachment]], Tensor], dict[str, Any]]


class WindowedEngine(ThreadedEngine):
    def __init__(
        self,
        card: Card,
        tokenizer: Tokenizer,
        decoder: Any,
        room: int,
        media: _Media | None = None,
        batch_pictures: bool = False,
    ) -> None:
        """`room` is how many tokens, padding included, one call may hold."""
        self._media, self._batch_pictures = media, batch_pictures
        decoder.generation_config = GenerationConfig()  # the checkpoint's own penalties must not reach our logits
        self._decoder = decoder
        self._room = room
        self._queue: list[Run] = []
        self._layers_run = 0
        for layers in decoder.modules():
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_hook(self._count_layer)
        self._pads = self._ignores_padding(card.vocab_size)
        if not self._pads:
            log.warning("padding changes the logits of %s, so only prompts of equal length share a batch", card.model)
        super().__init__(card, tokenizer)

    def admit(self, run: Run) -> None:
        self._queue.append(run)

    def drop(self, run: Run) -> None:
        self._queue.remove(run)

    def reset(self) -> None:
        self._queue.clear()
        release_memory(self._decoder.device)

    def progress(self) -> int | None:
        exchanges = super().progress()
        return None if exchanges is None else exchanges + self._layers_run

    def figures(self) -> dict[str, Any]:
        return super().figures() | {"sequences": sum(len(run.live) for run in list(self._queue))}

    def step(self) -> None:
        batch = self._next_batch()
        for run in dict.fromkeys(branch.run for branch in batch):
            self._score_prompt(run)
        batch = [branch for branch in batch if _going(branch)]
        if not batch:
            return
        rows = [[*branch.run.generation.prompt, *branch.tokens] for branch in batch]
        began = time.perf_counter()
        self.counts["computed_tokens"] += sum(map(len, rows)) - len(rows)  # each row's last counts with its step

        def choose(logits: Floats) -> list[int] | None:
            nonlocal began
            going = sum(map(_going, batch))
            for branch, row in zip(batch, logits, strict=True):
                if _going(branch):
                    branch.advance(row)
            self.counts["computed_tokens"] += going
            self.stepped(going, time.perf_counter() - began)
            began = time.perf_counter()
            self.exchange()
            if self._whose_turn(self._runs.values()) != batch[0].run.generation.priority:
                return None
            return [branch.tokens[-1] if _going(branch) else 0 for branch in batch] if any(map(_going, batch)) else None

        self.counts["batches"] += 1
        # Finished rows grow with the others, so the call ends before the longest outgrows the context or the
        # memory. Whoever is left goes on in the next call.
        widest = min(self.card.context, self._room // len(rows))
        self._generate(rows, max(widest - max(map(len, rows)), 1), choose, [*map(_files, batch)])

    def _whose_turn(self, runs: Iterable[Run]) -> int | None:
        priorities = sorted({run.generation.priority for run in runs})
        turn = self.counts["steps"] // _TURN % _TURNS
        return priorities[turn if turn < len(priorities) else 0] if priorities else None

    def _next_batch(self) -> list[Branch]:
        """The oldest branch of the priority whose turn it is, and those after it that are near enough in length."""
        batch: list[Branch] = []
        width = tokens = 0
        priority = self._whose_turn(self._queue)
        for run in self._queue:
            for branch in run.live if run.generation.priority == priority else ():
                length = len(run.generation.prompt) + len(branch.tokens)
                rows, wider = len(batch) + 1, max(width, length)
                padding = rows * wider - tokens - length
                most_padding = max(rows * _FREE_PADDING, tokens + length) if self._pads else 0
                fits = rows * wider <= _MOST_PROMPT_TOKENS and rows * (wider + _HEADROOM) <= self._room
                if not batch or (fits and padding <= most_padding and self._mix(batch[0], branch)):
                    batch.append(branch)
                    width, tokens = wider, tokens + length
        return batch

    def _mix(self, first: Branch, other: Branch) -> bool:
        """Not every processor batches pictures correctly, and few can beside rows that have none. Sound goes alone."""
        kinds = [{it.media.kind for it in _files(branch)} for branch in (first, other)]
        return not any(kinds) or (kinds == [{"image"}, {"image"}] and self._batch_pictures)

    @torch.inference_mode()
    def _score_prompt(self, run: Run) -> None:
        """Each chunk starts again from the first token, since not every model's cache can be continued."""
        prompt = run.generation.prompt
        selects = "logits_to_keep" in inspect.signature(self._decoder.forward).parameters
        while run.live and (start := run.unscored) is not None:
            end = min(start + _SCORED_AT_ONCE, len(prompt) - 1)
            tokens = torch.tensor([prompt[:end]], device=self._decoder.device)
            selection = {"logits_to_keep": end - start} if selects else {}
            logits = self._decoder(input_ids=tokens, use_cache=False, **selection).logits[0, start - end :]
            for row in logits.float().cpu().numpy():
                run.score(row)
            self.exchange()

    @torch.inference_mode()
    def _generate(
        self,
        rows: Sequence[Sequence[int]],
        most_steps: int,
        choose: _Chooser,
        files: Sequence[Sequence[Attachment]] = (),
    ) -> None:
        width, device = max(map(len, rows)), self._decoder.device
        tokens = torch.tensor([[0] * (width - len(row)) + list(row) for row in rows], device=device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        ended = False

        def force(_: Tensor, logits: Tensor) -> Tensor:
            nonlocal ended
            chosen = None if ended else choose(logits.float().cpu().numpy())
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
        """Some recurrent models read the padding, and some count it in their positions. This also warms the model."""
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
    width = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", 0) or hidden // heads
    )
    return int(2 * getattr(config, "num_hidden_layers", 1) * width * decoder.dtype.itemsize)


def _files(branch: Branch) -> Sequence[Attachment]:
    return branch.run.generation.attachments


def _going(branch: Branch) -> bool:
    return not (branch.finished or branch.run.aborted or branch.run.error)
