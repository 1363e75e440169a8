"""A model's KV cache on the device, and the launches of the attention over it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.runtime.errors import OutOfResources

from headrace_worker.engine.backends.cuda.batch import Inputs
from headrace_worker.engine.backends.cuda.kernels import attention as kernels
from headrace_worker.engine.backends.cuda.kernels import launch_options, tokenwise
from headrace_worker.engine.backends.torch.attention import Layer
from headrace_worker.engine.paged.runner import PAGE

_MOST_SPLIT = 16  # with no more short tiles than this, whole contexts would leave most of the GPU idle
_SPLIT_PROGRAMS, _MOST_SPLITS = 1024, 64


class Tile(NamedTuple):
    """How the kernel is launched. None of these changes a bit of its result."""

    rows: int  # tokens times the heads that share a key
    warps: int
    stages: int


NARROW, WIDE = Tile(16, 2, 3), Tile(64, 4, 2)  # the fastest on an H100, for decodes and for prompts


class Heads(NamedTuple):
    """The shape of one layer's attention."""

    queries: int
    kv: int
    key_width: int
    value_width: int
    layer: Layer
    causal: bool = True

    @property
    def pages(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """The shapes of a page of its keys, and of its values."""
        return (self.kv, PAGE, self.key_width), (self.kv, PAGE, self.value_width)


class PagedAttention:
    def __init__(self, layers: Sequence[Heads], context: int, dtype: torch.dtype, device: torch.device) -> None:
        self.layers, self.dtype, self.device = layers, dtype, device
        self.pools: list[Tensor] = []  # each layer's keys, then its values, with a row for each page
        self._stacks: list[Tensor] = []  # the same, with the pools of one shape in one tensor
        self._group_lanes = max(next_power_of_2(it.queries // it.kv) for it in layers)
        self._tiles = [tile._replace(rows=max(tile.rows, self._group_lanes)) for tile in (NARROW, WIDE)]
        self.tile_tokens = (self._tiles[0].rows // self._group_lanes, self._tiles[1].rows // self._group_lanes)
        self._segments = cdiv(context, kernels.SEGMENT.value)
        parts = _MOST_SPLIT * max(it.queries for it in layers) * self._segments
        self._numerators = torch.empty(parts, max(_lanes(it.value_width) for it in layers), device=device)
        self._statistics = torch.empty(parts, 2, device=device)

    def allocate(self, pages: int) -> None:
        self.free()
        shapes = [shape for layer in self.layers for shape in layer.pages]
        stacks = {
            shape: torch.empty(count, pages, *shape, dtype=self.dtype, device=self.device)
            for shape, count in Counter(shapes).items()
        }
        pools = {shape: iter(stack) for shape, stack in stacks.items()}
        self._stacks, self.pools = list(stacks.values()), [next(pools[shape]) for shape in shapes]

    def free(self) -> None:
        self._stacks, self.pools = [], []

    def copy_page(self, source: int, target: int) -> None:
        for stack in self._stacks:
            stack[:, target] = stack[:, source].clone()

    def store(self, layer: int, inputs: Inputs, keys: Tensor, values: Tensor) -> None:
        """Put a step's keys and values, each [tokens, heads, width], into their pages."""
        for heads, pool in zip((keys, values), self.pools[2 * layer : 2 * layer + 2], strict=True):
            tokens, count, width = heads.shape
            tokenwise.store[tokens, count](heads.contiguous(), inputs.slots, pool, count, width, _lanes(width))

    def attend(self, layer: int, inputs: Inputs, queries: Tensor, outputs: Tensor) -> None:
        """Each row of `queries` begins with a token's heads, and each of `outputs` gets them. Padding gets nothing."""
        heads, short = self.layers[layer], len(inputs.short_tiles) // 4
        shared: dict[str, Any] = launch_options(self.device) | {
            "segments": self._segments,
            "HEADS": heads.queries,
            "VALUE": heads.value_width,
            "VALUE_LANES": _lanes(heads.value_width),
            "OUTPUT_STRIDE": outputs.stride(0),
            "WINDOW": heads.layer.window,
        }

        def launch(kind: int, tiles: Tensor, splits: int) -> None:
            rows, warps, stages = self._tiles[kind]
            try:
                kernels.attend[heads.kv, len(tiles) // 4, splits](
                    *(queries, *self.pools[2 * layer : 2 * layer + 2], outputs, tiles, inputs.tables),
                    *(self._numerators, self._statistics),
                    scale=float(heads.layer.scale),
                    KV_HEADS=heads.kv,
                    KEY=heads.key_width,
                    KEY_LANES=_lanes(heads.key_width),
                    QUERY_STRIDE=queries.stride(0),
                    SOFTCAP=float(heads.layer.softcap),
                    CAUSAL=heads.causal,
                    GROUP_LANES=self._group_lanes,
                    ROWS=rows,
                    SPLIT=splits > 1,
                    num_warps=warps,
                    num_stages=stages,
                    **shared,
                )
            except OutOfResources:  # wide heads, on a GPU with little shared memory
                if stages == 1:
                    raise
                self._tiles[kind] = Tile(rows, warps, stages - 1)
                launch(kind, tiles, splits)

        if short > _MOST_SPLIT:
            launch(0, inputs.short_tiles, 1)
        elif short:
            splits = min(_SPLIT_PROGRAMS // (short * heads.kv), _MOST_SPLITS, self._segments)
            launch(0, inputs.short_tiles, max(splits, 2))
            parts = self._numerators, self._statistics, outputs, inputs.positions, inputs.short_tokens
            kernels.merge_segments[short, heads.queries](*parts, num_warps=1, **shared)
        if len(inputs.long_tiles):
            launch(1, inputs.long_tiles, 1)


def _lanes(width: int) -> int:
    return int(max(next_power_of_2(width), 16))  # tl.dot takes no shorter side
