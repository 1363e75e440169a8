"""The Llama family's forward pass, as a table of ops, and the draw from its logits."""

import math
from array import array
from collections.abc import Sequence

from headrace_worker.engine.backends.cpu.cache import Cache
from headrace_worker.engine.backends.cpu.kernels.draw import RECORD, draw_rows
from headrace_worker.engine.backends.cpu.kernels.linear import Ending
from headrace_worker.engine.backends.cpu.kernels.ops import Batch, Op
from headrace_worker.engine.backends.cpu.team import Program, Team
from headrace_worker.engine.backends.cpu.weights import Axis, Layer, Matrix, Projection, Rows, Weights, embedding_op
from headrace_worker.engine.models.config import LlamaShape
from headrace_worker.engine.paged.runner import HostStep
from headrace_worker.engine.sampling.draw import Draw, draw

_CLEAR = 1e-3  # far more than the kernel's arithmetic can differ from numpy's


class KernelLogits(HostStep):
    def __init__(self, team: Team, rows: int, vocab_size: int, width: int) -> None:
        self.buffer = Rows(rows, width)
        super().__init__(self.buffer.floats[:, :vocab_size])
        address, pitch = self.buffer.at()
        self._team = team
        self._program = Program(team, [draw_rows.op(Batch.ROWS, logits=address, pitch=pitch, width=width)])

    def draw(self, outputs: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        """Draw with the kernel. Where its winner is close or may be filtered out, numpy's `draw` decides."""
        records = array("B")
        for row, how in zip(outputs, draws, strict=True):
            records.frombytes(RECORD.pack(row, how.temperature, how.key, how.top_k > 0 or how.top_p < 1, 0, 0, 0, 0, 0))
        self._team.run(self._program, len(outputs), 0, 0, 0, records.buffer_info()[0])
        tokens = []
        for (row, _, _, _, token, lead, score, likelier, share), how in zip(
            RECORD.iter_unpack(records), draws, strict=True
        ):
            sure = not how.temperature or (
                lead > _CLEAR
                and (not how.min_p or score > math.log(how.min_p) + _CLEAR)
                and (not how.top_k or likelier + 1 < how.top_k)
                and (how.top_p >= 1 or not likelier or (not how.top_k and share < how.top_p - _CLEAR))
            )
            tokens.append(token if sure else draw(self.logits(row), how))
        return tokens


class Forward:
    """The program of one step, with buffers for up to `rows` tokens."""

    def __init__(self, shape: LlamaShape, weights: Weights, cache: Cache, team: Team, rows: int) -> None:
        self.rows = rows
        self.logits = KernelLogits(team, rows, shape.logits, Axis(shape.logits).padded)
        self._weights, self._cache = weights, cache
        qkv = weights.queries.padded + 2 * weights.keys.padded
        widths = (weights.hidden.padded, qkv, weights.queries.padded, weights.inner.padded)
        self.stream, self._qkv, self._attended, self._inner = (Rows(rows, width) for width in widths)
        self._projection = Projection(rows, max(widths), weights.ones, shape.hidden, shape.norm_eps)

        ops = [embedding_op(weights.embedding, self.stream.at())]
        self.layer_ends = []  # in ops
        for index, layer in enumerate(weights.layers):
            ops += self._layer(index, layer)
            self.layer_ends.append(len(ops))
        logits = self.logits.buffer
        if isinstance(weights.output, Matrix):
            ops += self._project(Batch.OUTPUTS, self.stream, weights.final_gains, weights.output, Ending.STORE, logits)
        else:
            ops.append(weights.output.op(Batch.OUTPUTS, self.stream.at(), logits.at()))
        self.program = Program(team, ops)

    def _layer(self, index: int, layer: Layer) -> list[Op]:
        # Once the last layer has stored its keys, only the rows whose logits are wanted matter.
        last = index == len(self._weights.layers) - 1
        rows, tiles = (Batch.OUTPUTS, Batch.OUTPUT_TILES) if last else (Batch.ROWS, Batch.TILES)
        ops, out = [], self._qkv.at()
        for matrix in layer.qkv:
            ops += self._projection.ops(Batch.ROWS, self.stream.at(), matrix, Ending.STORE, out, layer.attention_gains)
            out = out._replace(address=out.address + matrix.rows * 4)
        return [
            *ops,
            self._cache.store_op(index, self._qkv.at(), layer.head_gains),
            self._cache.attend_op(index, tiles, self._qkv.at(), self._attended.at()),
            *self._project(rows, self._attended, 0, layer.out, Ending.ADD, self.stream),
            *self._project(rows, self.stream, layer.mlp_gains, layer.gate_up, Ending.SWIGLU, self._inner),
            *self._project(rows, self._inner, 0, layer.down, Ending.ADD, self.stream),
        ]

    def _project(self, rows: Batch, source: Rows, gains: int, matrix: Matrix, ending: Ending, out: Rows) -> list[Op]:
        """Make the ops of a linear layer. Unless `gains` is 0, an RMSNorm comes first."""
        return self._projection.ops(rows, source.at(), matrix, ending, out.at(), gains)
