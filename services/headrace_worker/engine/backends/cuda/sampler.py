"""Draws every kind of token where the logits are. Only tokens and logprobs go back to the host."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv, next_power_of_2

from headrace.messages import Logprob
from headrace_worker.engine.backends.cuda.kernels import sampling as kernels
from headrace_worker.engine.backends.cuda.memory import Download, upload
from headrace_worker.engine.paged.runner import Request, Sampled
from headrace_worker.engine.sampling.draw import COLDEST, LOWEST_LOGPROB, REACH, Draw, Floats

_RECORD = struct.Struct("<3iQ4i4f")  # the fields that the kernels name
_AT_ONCE = 256  # draws; each takes a float32 copy of its logits
_ALTERNATIVES = 32  # the kernels are compiled for so many, or for the next power of two


class DeviceSampler:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.latest = torch.zeros(1024, dtype=torch.int32, device=device)  # each row's latest token
        self._size, self._device = vocab_size, device
        self._blocks = cdiv(vocab_size, kernels.BLOCK.value)
        self._no_masks = torch.zeros(1, dtype=torch.uint8, device=device)

    def queue(self, logits: Tensor, requests: Sequence[Request]) -> Download:
        """Queue these draws. `read` makes sense of what comes back."""
        rows = 1 + max((row for _, _, row in requests if row is not None), default=0)
        if rows > len(self.latest):
            self.latest = torch.cat([self.latest, self.latest.new_zeros(rows)])
        parts = (requests[first : first + _AT_ONCE] for first in range(0, len(requests), _AT_ONCE))
        return Download([tensor for part in parts for tensor in self._draw(logits, part)], self._device)

    def read(self, download: Download, requests: Sequence[Request]) -> list[Sampled]:
        tensors, sampled = iter(download.wait()), list[Sampled]()
        for tokens in tensors:
            draws = [draw for _, draw, _ in requests[len(sampled) : len(sampled) + len(tokens)]]
            reports = next(tensors).numpy() if any(draw.logprobs is not None for draw in draws) else np.empty(0)
            for number, (token, draw) in enumerate(zip(tokens.tolist(), draws, strict=True)):
                wanted = None if draw.logprobs is None else min(draw.logprobs, self._size)
                sampled.append((token, None if wanted is None else _logprob(reports[number, : 2 + wanted].tolist())))
        return sampled

    def _draw(self, logits: Tensor, requests: Sequence[Request]) -> Iterator[Tensor]:
        """Yields the tokens, and then the reports for their logprobs if any draw wants them."""
        count, size, blocks, lanes = len(requests), self._size, self._blocks, next_power_of_2(self._blocks)
        bitmasks: list[bytes] = []
        packed = bytearray().join([self._record(*request, bitmasks) for request in requests])
        records = upload(np.frombuffer(packed, np.int32), self._device)
        masks = (
            upload(np.frombuffer(bytearray().join(bitmasks), np.uint8), self._device) if bitmasks else self._no_masks
        )
        source = logits, logits.stride(0), records, masks

        copies = logits.new_empty(count, size, dtype=torch.float32)
        kernels.gather[count, blocks](*source, copies, size)
        self._process(copies.view(-1), [draw for _, draw, _ in requests])
        bests, tokens = copies.max(1)
        cuts, peaks, winners = torch.empty_like(bests), bests.new_empty(count, blocks), records.new_empty(count, blocks)
        kernels.find_cuts[(count,)](copies, records, bests, cuts, size, num_warps=16)
        kernels.gumbel_argmax[count, blocks](copies, records, bests, cuts, peaks, winners, size)
        kernels.choose[(count,)](records, bests, tokens, peaks, winners, self.latest, blocks, lanes)
        yield tokens

        if wanted := [draw.logprobs for _, draw, _ in requests if draw.logprobs is not None]:
            most = next_power_of_2(max(min(max(wanted), size), _ALTERNATIVES))
            summaries, reports = bests.new_empty(count, blocks, 1 + most, 2), bests.new_empty(count, 2 + most, 2)
            kernels.summarize_blocks[count, blocks](*source, summaries, size, most)
            kernels.summarize[(count,)](*source, summaries, tokens, reports, size, most, blocks, lanes)
            yield reports

    def _record(self, output: int, draw: Draw, row: int | None, bitmasks: list[bytes]) -> bytes:
        """Pack a draw for the kernels. Its bitmasks are added to the list, and the record has their numbers."""
        draw_mask = logprob_mask = -1
        if processors := draw.processors:
            length = cdiv(self._size, 8)
            bitmask = processors.bitmask and processors.bitmask[:length]
            if processors.allowed:
                allowed = np.packbits(np.bincount(processors.allowed, minlength=self._size), bitorder="little")
                draw_mask = logprob_mask = len(bitmasks)
                bitmasks.append(allowed.tobytes())
                bitmask = bitmask and (allowed & np.frombuffer(bitmask, np.uint8)).tobytes()
            if bitmask:
                draw_mask = len(bitmasks)
                bitmasks.append(bitmask)
        temperature = 0.0 if draw.temperature < COLDEST or draw.top_k == 1 else draw.temperature
        return _RECORD.pack(
            *(output, -1 if row is None else row, -1 if draw.forced is None else draw.forced, draw.key),
            *(draw_mask, logprob_mask, -1 if draw.logprobs is None else min(draw.logprobs, self._size)),
            *(draw.top_k if draw.top_k < self._size else 0, temperature, REACH * temperature, draw.top_p),
            math.log(draw.min_p) if draw.min_p > 0 else -math.inf,
        )

    def _process(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        """Apply the penalties, biases and bans to the draws' logits, which lie end to end.

        It goes in rounds, in the host's order, and within a round no logit is changed twice.
        """
        rounds: dict[int, list[tuple[int, Any, Any]]] = defaultdict(list)  # a draw's number, tokens and amounts
        for number, draw in enumerate(draws):
            if it := draw.processors:
                edits: list[tuple[Any, Any]] = [(it.repeated, it.repetition_penalty), *it.biases, (it.banned, -np.inf)]
                for turn, (tokens, amounts) in enumerate(edits):
                    if len(tokens):
                        rounds[turn].append((number, tokens, amounts))
        for turn in sorted(rounds):
            places, amounts = (upload(array, self._device) for array in _flattened(rounds[turn], self._size))
            found = logits[places]
            logits[places] = found + amounts if turn else torch.where(found > 0, found / amounts, found * amounts)


def _flattened(edits: list[tuple[int, Any, Any]], size: int) -> tuple[NDArray[np.int64], Floats]:
    total, end = sum(len(tokens) for _, tokens, _ in edits), 0
    places, amounts = np.empty(total, np.int64), np.empty(total, np.float32)
    for number, tokens, amount in edits:
        start, end = end, end + len(tokens)
        np.add(tokens, number * size, out=places[start:end])
        amounts[start:end] = amount
    return places, amounts


def _logprob(report: list[list[float]]) -> Logprob:
    (peak, weight), *pairs = report
    total = peak + math.log(weight) if weight > 0 else math.inf
    drawn, *top = (
        (int(token), logit - total if logit - total > LOWEST_LOGPROB else LOWEST_LOGPROB) for logit, token in pairs
    )
    return Logprob(*drawn, top)
