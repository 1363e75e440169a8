"""The vision tower and connector of the Idefics3 family, on the CPU kernels."""

from array import array
from dataclasses import dataclass

from headrace_worker.engine.backends.cpu.cache import Cache
from headrace_worker.engine.backends.cpu.kernels.linear import Ending
from headrace_worker.engine.backends.cpu.kernels.ops import Batch, Op
from headrace_worker.engine.backends.cpu.team import Program, Team
from headrace_worker.engine.backends.cpu.weights import Axis, Matrix, Norm, Packed, Place, Projection, Rows, heads_axis
from headrace_worker.engine.media.embedder import Encoding
from headrace_worker.engine.models.config import VisionShape
from headrace_worker.engine.models.precision import Precision
from headrace_worker.engine.models.weights import WeightFiles
from headrace_worker.engine.paged.runner import PAGE
from headrace_worker.engine.sampling.draw import Floats

_TILE = 12  # patches that attend together
_CHUNK = 11 * _TILE  # patches in one program; their activations stay in a core's own cache


@dataclass(frozen=True)
class _Layer:
    first_norm: Norm
    qkv: Matrix
    out: Matrix
    second_norm: Norm
    up: Matrix
    down: Matrix


class _Weights(Packed):
    """Always of 16 bits: a tower's time goes into arithmetic, which 8-bit weights do not speed up."""

    def __init__(self, shape: VisionShape, checkpoint: WeightFiles, team: Team) -> None:
        self.hidden, self.inner, self._eps = Axis(shape.hidden), Axis(shape.intermediate), shape.norm_eps
        self.heads, self.pixels = heads_axis(shape.attention, shape.heads), Axis(3 * shape.patch**2)
        self.merged, self.text = Axis(shape.hidden * shape.merge**2), Axis(shape.text_hidden)
        self.widest = max(axis.padded for axis in (self.inner, self.heads, self.pixels, self.merged))
        rows = shape.layers * (4 * self.heads.padded + 2 * self.inner.padded) + self.pixels.padded
        size = rows * (2 * self.hidden.padded + 64) + (self.text.padded + 2) * (2 * self.widest + 64)
        super().__init__(checkpoint, team, Precision(16), size + ((shape.layers + 1) << 18), self.widest)

        self.patches = self._matrix(self.pixels, ("vision_model.embeddings.patch_embedding", self.hidden))
        table = checkpoint.floats("vision_model.embeddings.position_embedding.weight", shape.side**2, shape.hidden)
        self.positions = table[list(shape.positions)]
        self.layers = [self._layer(f"vision_model.encoder.layers.{index}") for index in range(shape.layers)]
        self.last_norm = self._norm("vision_model.post_layernorm")
        self.connector = self._matrix(self.merged, ("connector.modality_projection.proj", self.text))

    def _layer(self, name: str) -> _Layer:
        return _Layer(
            self._norm(f"{name}.layer_norm1"),
            self._matrix(self.hidden, *((f"{name}.self_attn.{part}_proj", self.heads) for part in "qkv")),
            self._matrix(self.heads, (f"{name}.self_attn.out_proj", self.hidden)),
            self._norm(f"{name}.layer_norm2"),
            self._matrix(self.hidden, (f"{name}.mlp.fc1", self.inner)),
            self._matrix(self.inner, (f"{name}.mlp.fc2", self.hidden)),
        )

    def _norm(self, name: str) -> Norm:
        return self._layer_norm(name, self.hidden, self._eps)


class CpuTower:
    """Each layer is two passes over a tile's chunks: the first stores all keys, and the second attends to them."""

    def __init__(self, shape: VisionShape, files: WeightFiles, team: Team) -> None:
        self._shape, self._team = shape, team
        self._weights = weights = _Weights(shape, files, team)
        patches, tokens = shape.side**2, (shape.side // shape.merge) ** 2
        self._cache = Cache(shape.attention, pages := -(-patches // PAGE), team)
        self._cache.cover(patches)
        self._pixels, self._qkv = Rows(patches, weights.pixels.padded), Rows(patches, 3 * weights.heads.padded)
        self._stream, self._normed = Rows(patches, weights.hidden.padded), Rows(patches, weights.hidden.padded)
        self._attended, self._inner = Rows(_CHUNK, weights.heads.padded), Rows(_CHUNK, weights.inner.padded)
        self._merged, self._result = Rows(tokens, weights.merged.padded), Rows(tokens, weights.text.padded)
        self._projection = Projection(max(_CHUNK, tokens), max(weights.widest, weights.hidden.padded), weights.ones)
        self._table = array("i", [patches, *range(pages)])  # the length comes before the page table

        chunks = [range(first, min(first + _CHUNK, patches)) for first in range(0, patches, _CHUNK)]
        starts = [chunk.start for chunk in chunks]
        places = [(self._pixels.at(it), self._stream.at(it)) for it in starts]
        passes = [[self._project(pixels, weights.patches, Ending.ADD, stream) for pixels, stream in places]]
        for layer in weights.layers:
            passes += [[self._store_keys(layer, it) for it in starts], [self._attend(layer, it) for it in starts]]
        passes.append([[self._norm(weights.last_norm, it, self._normed.at(it))] for it in starts])
        self._passes = [[Program(team, ops) for ops in each] for each in passes]
        self._batches = [_lists(chunk) for chunk in chunks]
        self._connect = Program(
            team, self._project(self._merged.at(), weights.connector, Ending.STORE, self._result.at())
        )

    def __call__(self, pixels: Floats) -> Encoding:
        shape, side, merge = self._shape, self._shape.side, self._shape.merge
        grid = pixels[:, : side * shape.patch, : side * shape.patch].reshape(3, side, shape.patch, side, shape.patch)
        self._pixels.floats[:, : 3 * shape.patch**2] = grid.transpose(1, 3, 0, 2, 4).reshape(side**2, -1)
        self._stream.floats[:, : shape.hidden] = self._weights.positions
        for programs in self._passes:
            for program, (rows, tiles) in zip(programs, self._batches, strict=True):
                yield
                lists = (values.buffer_info()[0] for values in (rows, tiles, self._table))
                self._team.run(program, len(rows) // 3, 0, len(tiles) // 2, 0, *lists)
        # Each square of neighbouring patches makes one token.
        squares = self._normed.floats[:, : shape.hidden].reshape(side // merge, merge, side // merge, -1)
        merged = squares.transpose(0, 2, 1, 3).reshape((side // merge) ** 2, -1)
        self._merged.floats[:, : merged.shape[1]] = merged
        self._team.run(self._connect, len(merged))
        return self._result.floats[:, : shape.text_hidden].copy()

    def _store_keys(self, layer: _Layer, first: int) -> list[Op]:
        return [
            self._norm(layer.first_norm, first, self._normed.at()),
            *self._project(self._normed.at(), layer.qkv, Ending.STORE, self._qkv.at(first)),
            self._cache.store_op(0, self._qkv.at(first)),
        ]

    def _attend(self, layer: _Layer, first: int) -> list[Op]:
        stream = self._stream.at(first)
        return [
            self._cache.attend_op(0, Batch.TILES, self._qkv.at(first), self._attended.at(), causal=False),
            *self._project(self._attended.at(), layer.out, Ending.ADD, stream),
            self._norm(layer.second_norm, first, self._normed.at()),
            *self._project(self._normed.at(), layer.up, Ending.TANH_GELU, self._inner.at()),
            *self._project(self._inner.at(), layer.down, Ending.ADD, stream),
        ]

    def _norm(self, norm: Norm, first: int, out: Place) -> Op:
        return norm.op(Batch.ROWS, self._stream.at(first), out)

    def _project(self, source: Place, matrix: Matrix, ending: Ending, out: Place) -> list[Op]:
        return self._projection.ops(Batch.ROWS, source, matrix, ending, out)


def _lists(chunk: range) -> "tuple[array[int], array[int]]":
    """Make the Batch.ROW_LIST and Batch.TILE_LIST of a chunk of patches."""
    tiles = ((first, min(_TILE, len(chunk) - first)) for first in range(0, len(chunk), _TILE))
    return array("i", (it for at in chunk for it in (0, at, 1))), array("i", (it for tile in tiles for it in tile))
