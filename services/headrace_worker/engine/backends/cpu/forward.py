"""The Llama family's forward pass, as a table of ops."""

from headrace_worker.engine.backends.cpu.cache import Cache
from headrace_worker.engine.backends.cpu.kernels.attention import attend, rotate_and_store
from headrace_worker.engine.backends.cpu.kernels.fixed import embed
from headrace_worker.engine.backends.cpu.kernels.linear import Ending
from headrace_worker.engine.backends.cpu.kernels.ops import Batch, Op
from headrace_worker.engine.backends.cpu.logits import KernelLogits
from headrace_worker.engine.backends.cpu.projection import Place, Projection, Rows
from headrace_worker.engine.backends.cpu.team import Program, Team
from headrace_worker.engine.backends.cpu.weights import Layer, Matrix, Weights
from headrace_worker.engine.models.config import LlamaShape


class Forward:
    """With buffers for up to `rows` tokens."""

    def __init__(self, shape: LlamaShape, weights: Weights, cache: Cache, team: Team, rows: int) -> None:
        self.rows = rows
        self.logits = KernelLogits(team, rows, shape.vocab_size, weights.vocabulary.padded)
        self._shape, self._weights, self._cache = shape, weights, cache
        widths = (weights.hidden.padded, weights.layers[0].qkv.rows, weights.queries.padded, weights.inner.padded)
        self.stream, self._qkv, self._attended, self._inner = (Rows(rows, width) for width in widths)
        self._projection = Projection(rows, max(widths), weights.ones, shape.hidden, shape.norm_eps)

        table = weights.embedding
        ops = [
            embed.op(
                Batch.ROWS,
                weights=table.strips,
                units=table.units,
                width=table.width,
                eight_bit=table.eight_bit,
                out=self.stream.block.address,
                pitch=self.stream.pitch,
            )
        ]
        self.layer_ends = []  # in ops
        for index, layer in enumerate(weights.layers):
            ops += self._layer(index, layer)
            self.layer_ends.append(len(ops))
        ops += self._project(Batch.OUTPUTS, self.stream, weights.final_gains, weights.output, Ending.STORE, self.logits)
        self.program = Program(team, ops)

    def _layer(self, index: int, layer: Layer) -> list[Op]:
        shape, cache = self._shape, self._cache
        # Once the last layer has stored its keys, only the rows whose logits are wanted matter.
        last = index == len(shape.windows) - 1
        rows, tiles = (Batch.OUTPUTS, Batch.OUTPUT_TILES) if last else (Batch.ROWS, Batch.TILES)
        common = {
            "qkv": self._qkv.block.address,
            "pitch": self._qkv.pitch,
            "width": cache.width,
            "cache": cache.layer(index),
            "page_bytes": cache.page_bytes,
        }
        return [
            *self._project(Batch.ROWS, self.stream, layer.attention_gains, layer.qkv, Ending.STORE, self._qkv),
            rotate_and_store.op(
                Batch.ROWS,
                heads=shape.heads,
                kv_heads=shape.kv_heads,
                head_dim=shape.head_dim,
                gains=layer.head_gains,
                eps=float(shape.norm_eps),
                angles=cache.angles.address,
                **common,
            ),
            attend.op(
                tiles,
                each=shape.kv_heads,
                group=shape.heads // shape.kv_heads,
                scale=shape.head_dim**-0.5,
                window=shape.windows[index] or 2**30,
                length=0,
                scratch=cache.scratch.address,
                scratch_pitch=cache.scratch_pitch,
                out=self._attended.block.address,
                out_pitch=self._attended.pitch,
                **common,
            ),
            *self._project(rows, self._attended, None, layer.out, Ending.ADD, self.stream),
            *self._project(rows, self.stream, layer.mlp_gains, layer.gate_up, Ending.SWIGLU, self._inner),
            *self._project(rows, self._inner, None, layer.down, Ending.ADD, self.stream),
        ]

    def _project(
        self, rows: Batch, source: Rows, gains: int | None, matrix: Matrix, ending: Ending, out: Rows | KernelLogits
    ) -> list[Op]:
        """A linear layer; with `gains`, behind an RMSNorm."""
        place = Place(out.block.address, out.pitch)
        return self._projection.ops(rows, source.at(), matrix, ending, place, gains or 0)
