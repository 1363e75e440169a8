"""The BERT family on the CPU kernels. A step is one program over passages that lie end to end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headrace_worker.engine.backends.cpu.cache import Cache
from headrace_worker.engine.backends.cpu.kernels.linear import Ending
from headrace_worker.engine.backends.cpu.kernels.ops import Batch, Op
from headrace_worker.engine.backends.cpu.team import Program, Team
from headrace_worker.engine.backends.cpu.weights import Axis, Matrix, Norm, Packed, Projection, Rows, heads_axis
from headrace_worker.engine.interface import Passage
from headrace_worker.engine.models.bert import BertLayer, embedding_tables, layers_of
from headrace_worker.engine.models.config import BertShape
from headrace_worker.engine.models.passages import most_passages, pack, unfold
from headrace_worker.engine.models.precision import Precision
from headrace_worker.engine.models.weights import WeightFiles
from headrace_worker.engine.paged.runner import PAGE
from headrace_worker.engine.sampling.draw import Floats

_TILE = 60  # tokens that attend together; whole register tiles on every processor


@dataclass(frozen=True)
class _Layer:
    qkv: Matrix
    out: Matrix
    attention_norm: Norm
    up: Matrix
    down: Matrix
    mlp_norm: Norm


class _Weights(Packed):
    """Always of 16 bits: an encoder's time goes into arithmetic, and not into reading weights."""

    def __init__(self, shape: BertShape, files: WeightFiles, team: Team) -> None:
        self.hidden, self.inner = Axis(shape.hidden), Axis(shape.intermediate)
        self.heads, self._eps = heads_axis(shape.attention, shape.heads), shape.norm_eps
        self.widest = max(axis.padded for axis in (self.hidden, self.inner, self.heads))
        size = shape.layers * (4 * self.heads.padded + 2 * self.inner.padded) * (2 * self.hidden.padded + 64)
        super().__init__(files, team, Precision(16), size + ((shape.layers + 1) << 18), self.widest)
        self.first_norm = self._layer_norm("embeddings.LayerNorm", self.hidden, self._eps)
        self.layers = [self._layer(names) for names in layers_of(shape)]

    def _layer(self, names: BertLayer) -> _Layer:
        return _Layer(
            self._matrix(self.hidden, *((name, self.heads) for name in names.qkv)),
            self._matrix(self.heads, (names.out, self.hidden)),
            self._layer_norm(names.attention_norm, self.hidden, self._eps),
            self._matrix(self.hidden, (names.up, self.inner)),
            self._matrix(self.inner, (names.down, self.hidden)),
            self._layer_norm(names.mlp_norm, self.hidden, self._eps),
        )


class CpuEncoder:
    step_tokens = 256

    def __init__(self, shape: BertShape, files: WeightFiles, team: Team, context: int, *, first_only: bool) -> None:
        """With `first_only`, the last layer is finished for each passage's first token alone."""
        self.name = f"CPU kernels, {team.target.name}"
        self._shape, self._team, self._first_only = shape, team, first_only
        self._tables = embedding_tables(shape, files)
        self._weights = weights = _Weights(shape, files, team)
        rows = max(context, self.step_tokens)
        self._cache = Cache(shape.attention, rows // PAGE + most_passages(self.step_tokens), team)
        self._cache.cover(context)
        widths = (weights.hidden.padded, 3 * weights.heads.padded, weights.heads.padded, weights.inner.padded)
        self._stream, self._qkv, self._attended, self._inner = (Rows(rows, width) for width in widths)
        self._projection = Projection(rows, weights.widest, weights.ones)
        ops = [weights.first_norm.op(Batch.ROWS, self._stream.at(), self._stream.at())]
        for layer in weights.layers:
            ops += self._layer(layer, last=layer is weights.layers[-1])
        self._program = Program(team, ops)

    def states(self, passages: Sequence[Passage]) -> list[Floats]:
        packed, count = pack(passages, self._shape), len(passages)
        lengths, stream = packed.lengths, self._stream.floats[:, : self._shape.hidden]
        # Each passage's page table comes after its length.
        pages = -(-lengths // PAGE)
        starts = np.cumsum(pages + 1) - pages
        tables = np.insert(np.arange(pages.sum()), starts - np.arange(1, count + 1), lengths)
        # The rows that are wanted come first. A tile is a run of one passage's rows.
        order, runs = np.arange(len(packed.tokens)), lengths
        if self._first_only:
            order, runs = np.argsort(packed.offsets > 0, stable=True), np.append(np.ones_like(lengths), lengths - 1)
        run, place = unfold(-(-runs // _TILE))
        tiles = np.stack([(np.cumsum(runs) - runs)[run] + place * _TILE, np.minimum(runs[run] - place * _TILE, _TILE)])
        rows = np.stack([packed.tokens, packed.offsets, starts[packed.owners]])[:, order]

        words, positions, types = self._tables
        np.add(words[rows[0]] + types[packed.types[order]], positions[packed.positions[order]], stream[: len(order)])
        lists = [np.ascontiguousarray(it.T, np.int32) for it in (rows, tiles, tables)]
        outputs, output_tiles = (count, count) if self._first_only else (len(order), len(run))
        self._team.run(self._program, len(order), outputs, len(run), output_tiles, *(it.ctypes.data for it in lists))
        return np.split(stream[:outputs], np.cumsum(runs[: count - 1]))

    def progress(self) -> int:
        return self._team.progress

    def _layer(self, layer: _Layer, last: bool) -> list[Op]:
        rows, tiles = (Batch.OUTPUTS, Batch.OUTPUT_TILES) if last else (Batch.ROWS, Batch.TILES)
        stream, qkv, attended, inner = (it.at() for it in (self._stream, self._qkv, self._attended, self._inner))
        return [
            *self._projection.ops(Batch.ROWS, stream, layer.qkv, Ending.STORE, qkv),
            self._cache.store_op(0, qkv),
            self._cache.attend_op(0, tiles, qkv, attended, causal=False),
            *self._projection.ops(rows, attended, layer.out, Ending.ADD, stream),
            layer.attention_norm.op(rows, stream, stream),
            *self._projection.ops(rows, stream, layer.up, Ending.GELU, inner),
            *self._projection.ops(rows, inner, layer.down, Ending.ADD, stream),
            layer.mlp_norm.op(rows, stream, stream),
        ]
