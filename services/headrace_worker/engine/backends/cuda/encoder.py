"""The BERT family on the Triton kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from headrace_worker.engine.backends.cuda.attention import Heads, PagedAttention
from headrace_worker.engine.backends.cuda.batch import Inputs
from headrace_worker.engine.backends.cuda.kernels import tokenwise
from headrace_worker.engine.backends.cuda.linear import PLAIN, Linear, Method, multiply
from headrace_worker.engine.backends.cuda.memory import upload
from headrace_worker.engine.backends.cuda.weights import CheckpointTensors, Padded, padded
from headrace_worker.engine.backends.torch.attention import Layer
from headrace_worker.engine.interface import Passage
from headrace_worker.engine.models.bert import BertLayer, embedding_tables, layers_of
from headrace_worker.engine.models.config import BertShape
from headrace_worker.engine.models.passages import Packed, most_passages, pack, unfold
from headrace_worker.engine.paged.runner import PAGE
from headrace_worker.engine.sampling.draw import Floats

_SIZES = (128, 512, 2048, 8192)  # a step's rows are rounded up to one of these, for which the products are tuned


class _Block(NamedTuple):
    qkv: Linear
    out: Linear
    up: Linear
    down: Linear
    attention_norm: Tensor  # its gains and its bias, like the next
    mlp_norm: Tensor


class _Weights(Padded):
    def __init__(self, shape: BertShape, tensors: CheckpointTensors, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(tensors, dtype, device)
        self._shape = shape
        self.tables = [torch.from_numpy(it).to(device, dtype) for it in embedding_tables(shape, tensors)]
        self.first_norm = self._norm("embeddings.LayerNorm")
        self.blocks = [self._block(names) for names in layers_of(shape)]

    def _block(self, names: BertLayer) -> _Block:
        hidden, inner = self._shape.hidden, self._shape.intermediate
        return _Block(
            self._linear(hidden, [(name, hidden) for name in names.qkv]),
            self._linear(hidden, [(names.out, hidden)]),
            self._linear(hidden, [(names.up, inner)]),
            self._linear(inner, [(names.down, hidden)]),
            self._norm(names.attention_norm),
            self._norm(names.mlp_norm),
        )

    def _norm(self, name: str) -> Tensor:
        return torch.stack([self._vector(f"{name}.{part}", self._shape.hidden) for part in ("weight", "bias")])


class CudaEncoder:
    name = "native Triton"
    step_tokens = _SIZES[-1]

    def __init__(
        self, shape: BertShape, tensors: CheckpointTensors, device: torch.device, context: int, *, first_only: bool
    ) -> None:
        """With `first_only`, only each passage's first state is brought back from the device."""
        # bfloat16 has too few digits for a vector that is to agree with float32's.
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        self.methods: dict[str, Method] = {}  # by the kind of product; the others take PLAIN
        self._shape, self._device, self._first_only = shape, device, first_only
        self._weights = _Weights(shape, tensors, dtype, device)
        self._sizes = sorted({*_SIZES, max(context, self.step_tokens)})
        size = shape.hidden // shape.heads
        heads = Heads(shape.heads, shape.heads, size, size, Layer(size**-0.5, 0, 0), causal=False)
        self._attention = PagedAttention([heads], context, dtype, device)  # all layers take turns in its pages
        self._attention.allocate(self._sizes[-1] // PAGE + most_passages(self.step_tokens))
        self._layers_queued = 0

    def products(self) -> dict[str, tuple[int, list[Linear]]]:
        """Each kind of product, with its rows and every matrix that it is used for."""
        alike = [list(linears) for linears in zip(*(block[:4] for block in self._weights.blocks), strict=True)]
        return {linears[0].kind(rows): (rows, linears) for linears in alike for rows in self._sizes}

    def states(self, passages: Sequence[Passage]) -> list[Floats]:
        packed, hidden = pack(passages, self._shape), self._shape.hidden
        with torch.cuda.device_of(self._weights.first_norm):  # Triton launches on the thread's current device
            stream = self._forward(packed)[:, :hidden]
            if self._first_only:
                return list(stream[upload(packed.firsts, self._device)].float().cpu().numpy()[:, None])
            return np.split(stream[: len(packed.tokens)].float().cpu().numpy(), packed.firsts[1:])

    def progress(self) -> int:
        return self._layers_queued

    def _forward(self, packed: Packed) -> Tensor:
        weights, count, hidden = self._weights, len(packed.tokens), self._shape.hidden
        inputs = self._inputs(packed)
        rows = upload(np.stack([packed.tokens, packed.positions, packed.types]), self._device)
        words, positions, types = (table[own] for table, own in zip(weights.tables, rows, strict=True))
        stream = words.new_zeros(next(size for size in self._sizes if size >= count), padded(hidden))
        mixed = torch.zeros_like(stream)
        stream[:count, :hidden] = words + types + positions
        self._add_and_norm(stream, mixed, weights.first_norm)
        for block in weights.blocks:
            qkv = self._linear(stream, block.qkv)
            _, keys, values = qkv[:count, : 3 * hidden].view(count, 3, self._shape.heads, -1).unbind(1)
            self._attention.store(0, inputs, keys, values)
            self._attention.attend(0, inputs, qkv, mixed)
            self._add_and_norm(stream, self._linear(mixed, block.out), block.attention_norm)
            inner = torch.nn.functional.gelu(self._linear(stream, block.up))
            self._add_and_norm(stream, self._linear(inner, block.down), block.mlp_norm)
            self._layers_queued += 1
        return stream

    def _inputs(self, packed: Packed) -> Inputs:
        """Give each passage its own run of pages, and cut it into the attention's wide tiles."""
        lengths, step = packed.lengths, self._attention.tile_tokens[1]
        pages = -(-lengths // PAGE)
        starts, (owner, place) = np.cumsum(pages) - pages, unfold(-(-lengths // step))
        counts = np.minimum(lengths[owner] - place * step, step)
        tiles = np.stack([packed.firsts[owner] + place * step, lengths[owner], counts, starts[owner]], 1).ravel()
        lists = starts[packed.owners] * PAGE + packed.offsets, tiles, np.arange(pages.sum())
        slots, long_tiles, tables = (upload(it.astype(np.int32), self._device) for it in lists)
        return Inputs._make([slots[:0]] * 8)._replace(slots=slots, long_tiles=long_tiles, tables=tables)

    def _linear(self, inputs: Tensor, linear: Linear) -> Tensor:
        return multiply(inputs, linear, self.methods.get(linear.kind(len(inputs)), PLAIN))

    def _add_and_norm(self, stream: Tensor, update: Tensor, norm: Tensor) -> None:
        widths = self._shape.hidden, stream.shape[1], next_power_of_2(stream.shape[1])
        tokenwise.add_and_layer_norm[(len(stream),)](stream, update, norm, self._shape.norm_eps, *widths)
