"""Lays a step out in one of a few shapes, at fixed addresses, so that a CUDA graph of that shape can run it."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv

from headrace_worker.engine.backends.cuda.kernels import tokenwise
from headrace_worker.engine.backends.cuda.memory import pinned, upload
from headrace_worker.engine.models.passages import unfold
from headrace_worker.engine.paged.runner import EMBEDDED, PageTables, Span

SHORT = 16  # tokens; a span up to this length, such as a token and its draft tokens, goes into narrow tiles
_SIZES = (1, 8, 16, 32, 64, 128, 192, 256, 384, 512, *range(768, 2048, 256))  # then multiples of the next
_SIZE_STEP = 512
_OUTPUTS_BESIDE_PROMPTS = (16, 128, 256, 512)
_TABLE_ENTRIES = 1 << 22  # enough for steps whose contexts have 16 million tokens together
_BLOCK = 256


class StepShape(NamedTuple):
    """All that a step's launches depend on."""

    tokens: int
    outputs: int  # also bounds the tokens of short spans
    has_short: bool
    has_long: bool


class Inputs(NamedTuple):
    """A step on the device. The tokens of short spans come first, and padding last."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each token's key and value go; -1 for padding
    outputs: Tensor  # the tokens whose logits are wanted
    short_tokens: Tensor  # their count
    short_tiles: Tensor  # as the attention kernel takes them; padding has no tokens
    long_tiles: Tensor
    tables: Tensor


def size_for(tokens: int) -> int:
    return _SIZES[bisect_left(_SIZES, tokens)] if tokens <= _SIZES[-1] else cdiv(tokens, _SIZE_STEP) * _SIZE_STEP


def shape_for(short: int, long: int, outputs: int) -> StepShape:
    """The shape for so many tokens in short and in long spans."""
    tokens = size_for(short + long)
    if not long:
        return StepShape(tokens, tokens, True, False)
    room = next((room for room in _OUTPUTS_BESIDE_PROMPTS if max(short, outputs) <= room < tokens), tokens)
    return StepShape(tokens, room, bool(short) or room > _OUTPUTS_BESIDE_PROMPTS[0], True)


def shapes_up_to(most: int) -> list[StepShape]:
    """Every shape that a step of at most so many tokens can have, the largest first."""

    def each() -> Iterator[StepShape]:
        for size in set(map(size_for, range(1, most + 1))):
            yield shape_for(size, 0, 0)
            for outputs in (*_OUTPUTS_BESIDE_PROMPTS, size) if size > SHORT else ():
                yield from (shape_for(short, size - short, min(outputs, size)) for short in (0, 1))

    return sorted(set(each()), reverse=True)


class Batch:
    """The inputs of the current step. The page tables stay on the device, and a step sends only its new pages."""

    def __init__(self, most_tokens: int, tile_tokens: tuple[int, int], device: torch.device) -> None:
        """`tile_tokens` is how many tokens a narrow tile of the attention takes, and how many a wide one."""
        self.tables = torch.zeros(_TABLE_ENTRIES, dtype=torch.int32, device=device)  # replaced if it is outgrown
        self._host_tables = PageTables(_TABLE_ENTRIES)
        self._tile_tokens, self._device = tile_tokens, device
        size = size_for(most_tokens)
        self._buffer = self.tables.new_zeros(self._fields(StepShape(size, size, True, True))[-1].stop)

    def inputs(self, shape: StepShape) -> Inputs:
        return Inputs._make([*(self._buffer[field] for field in self._fields(shape)), self.tables])

    def stage(self, spans: Sequence[Span], latest: Tensor) -> tuple[StepShape, list[int]]:
        """Send a step to the device. Returns its shape, and the rows of the tokens that are EMBEDDED, span by span."""
        tables = np.array(self._update_tables(spans))
        lengths = np.array([len(span.tokens) for span in spans])
        starts, wanted = np.array([span.start for span in spans]), np.array([span.outputs for span in spans])
        is_short = lengths <= SHORT
        short, count = int(lengths[is_short].sum()), int(lengths.sum())
        firsts = np.where(is_short, np.cumsum(lengths * is_short), short + np.cumsum(lengths * ~is_short)) - lengths

        shape = shape_for(short, count - short, int(wanted.sum()))
        host = self._blank(shape)
        tokens, positions, slots, outputs, short_tokens, *tiles = (host[field] for field in self._fields(shape))
        owner, offset = unfold(lengths)
        rows = firsts[owner] + offset
        flat = np.fromiter(chain.from_iterable([span.tokens for span in spans]), np.int32, count)
        tokens[rows], positions[rows], slots[rows] = flat, starts[owner] + offset, tables[owner]
        pending = [number for number, span in enumerate(spans) if span.pending]
        tokens[(firsts + lengths - 1)[pending]] = [tokenwise.PENDING.value - spans[number].row for number in pending]
        owner, offset = unfold(wanted)
        outputs[: len(owner)], short_tokens[0] = (firsts + lengths - wanted)[owner] + offset, short
        for field, own, step in zip(tiles, (is_short, ~is_short), self._tile_tokens, strict=True):
            owner, offset = unfold(-(-lengths // step) * own)
            offset *= step
            tile = (
                firsts[owner] + offset,
                starts[owner] + offset,
                np.minimum(lengths[owner] - offset, step),
                tables[owner],
            )
            field.reshape(-1, 4)[: len(owner)] = np.stack(tile, 1)

        self._send(host, shape, latest)
        return shape, rows[flat == EMBEDDED].tolist()

    def stage_padding(self, shape: StepShape, latest: Tensor) -> None:
        """Send a step of this shape that has no token, and so touches no page."""
        self._send(self._blank(shape), shape, latest)

    def _blank(self, shape: StepShape) -> NDArray[np.int32]:
        fields = self._fields(shape)
        host = np.zeros(fields[-1].stop, np.int32)
        host[fields[Inputs._fields.index("slots")]] = -1
        return host

    def _send(self, host: NDArray[np.int32], shape: StepShape, latest: Tensor) -> None:
        self._buffer[: len(host)].copy_(pinned(host, self._device), non_blocking=True)
        tokens, positions, slots = (self._buffer[field] for field in self._fields(shape)[:3])
        grid = (cdiv(shape.tokens, _BLOCK),)
        tokenwise.resolve[grid](tokens, positions, slots, self.tables, latest, shape.tokens, _BLOCK)

    def _update_tables(self, spans: Sequence[Span]) -> list[int]:
        offsets, host = self._host_tables.update(spans), self._host_tables
        if len(host.array) > len(self.tables):
            self.tables = self.tables.new_zeros(len(host.array))
        if host.changed:
            places, pages = upload(np.array([host.changed, host.array[host.changed]], np.int32), self._device)
            self.tables[places] = pages
        return offsets

    def _fields(self, shape: StepShape) -> list[slice]:
        """Where each of the Inputs lies in the buffer. Each is aligned, or Triton would compile its kernels again."""
        long_tiles = cdiv(shape.tokens, self._tile_tokens[1]) + shape.tokens // (SHORT + 1)
        sizes = [*[shape.tokens] * 3, shape.outputs, 1, 4 * shape.outputs * shape.has_short]
        sizes.append(4 * long_tiles * shape.has_long)
        starts = accumulate((size + -size % 4 for size in sizes), initial=0)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
