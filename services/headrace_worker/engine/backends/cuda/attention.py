"""Cuts a step into tiles, and launches the attention kernel over them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv, next_power_of_2

from headrace_worker.engine.backends.cuda import kernels
from headrace_worker.engine.backends.torch.attention import Layer
from headrace_worker.engine.paged.runner import PAGE, PageTables, Span

_SMALLEST = 16  # tl.dot takes no shorter side
_PROMPT_ROWS = 64  # tokens times heads, in a tile of a step that has prompts
_PROGRAMS = 512  # a small decode step splits its contexts until about so many programs share the GPU
_MOST_SPLITS = 16
_TABLE_ENTRIES = 1 << 22  # enough for steps whose contexts have 16 million tokens together


class DeviceTables:
    """A copy of the page tables on the device, to which each step sends only its new pages."""

    def __init__(self, device: torch.device) -> None:
        self._host = PageTables(_TABLE_ENTRIES)
        self.tensor = torch.zeros(_TABLE_ENTRIES, dtype=torch.int64, device=device)

    def update(self, spans: Sequence[Span]) -> list[int]:
        """Returns where each span's table starts. Tables that outgrow `tensor` get a new one."""
        offsets, host = self._host.update(spans), self._host
        if len(host.array) > len(self.tensor):
            self.tensor = self.tensor.new_zeros(len(host.array))
        if host.changed:
            indices, pages = torch.from_numpy(np.array([host.changed, host.array[host.changed]])).to(self.tensor)
            self.tensor[indices] = pages
        return offsets


def cut(spans: Sequence[Span], offsets: Sequence[int], tile_tokens: int) -> NDArray[np.int64]:
    """The kernel's `tiles`, flattened. `offsets` says where each span's page table starts."""
    tiles: list[int] = []
    row = 0
    for span, offset in zip(spans, offsets, strict=True):
        length = len(span.tokens)
        for at in range(0, length, tile_tokens):
            tiles += (row + at, span.start + at, min(tile_tokens, length - at), offset)
        row += length
    return np.array(tiles, np.int64)


class PromptAttention:
    """For a step of any spans. A tile holds several tokens, which read each key once."""

    def __init__(self, spans: Sequence[Span], tables: DeviceTables) -> None:
        self._spans, self._offsets, self._tables = spans, tables.update(spans), tables.tensor
        self._tiles: dict[int, Tensor] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
        tokens = _PROMPT_ROWS // _tile_heads(query, keys)
        if tokens not in self._tiles:
            self._tiles[tokens] = torch.from_numpy(cut(self._spans, self._offsets, tokens)).to(query.device)
        return _launch(query, keys, values, layer, self._tiles[tokens], self._tables, rows=_PROMPT_ROWS, splits=1)


class DecodeAttention:
    """For tiles of one token each. The launch depends on their number alone, so a CUDA graph can hold it."""

    def __init__(self, tiles: Tensor, tables: Tensor) -> None:
        self._tiles = tiles
        self._tables = tables

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
        splits = min(next_power_of_2(cdiv(_PROGRAMS, len(query) * keys.shape[1])), _MOST_SPLITS)
        return _launch(query, keys, values, layer, self._tiles, self._tables, rows=_SMALLEST, splits=splits)


def _tile_heads(query: Tensor, keys: Tensor) -> int:
    return int(min(next_power_of_2(query.shape[1] // keys.shape[1]), _SMALLEST))


def _launch(
    query: Tensor, keys: Tensor, values: Tensor, layer: Layer, tiles: Tensor, tables: Tensor, *, rows: int, splits: int
) -> Tensor:
    query = query.contiguous()
    tokens, heads, key_width = query.shape
    _, kv_heads, value_width = values.shape
    key_lanes, value_lanes = (max(next_power_of_2(width), _SMALLEST) for width in (key_width, value_width))
    tile_heads = _tile_heads(query, keys)
    output = parts = log_sums = query.new_empty(tokens, heads, value_width)
    if splits > 1:
        parts = query.new_empty(tokens, heads, splits, value_width, dtype=torch.float32)
        log_sums = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    kernels.attend[len(tiles) // 4, kv_heads * cdiv(heads // kv_heads, tile_heads), splits](
        *(query, keys, values, parts, log_sums, tiles, tables, float(layer.scale), float(layer.softcap)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        KEY=key_width,
        VALUE=value_width,
        KEY_LANES=key_lanes,
        VALUE_LANES=value_lanes,
        WINDOW=layer.window,
        CAPPED=bool(layer.softcap),
        PAGE=PAGE,
        ROWS=rows,
        TILE_HEADS=tile_heads,
        BLOCK=64 if key_lanes <= 128 else 32,
        SPLITS=splits,
        num_stages=2,
    )
    if splits > 1:
        kernels.join[(tokens * heads,)](
            parts, log_sums, output, VALUE=value_width, VALUE_LANES=value_lanes, SPLITS=splits
        )
    return output
