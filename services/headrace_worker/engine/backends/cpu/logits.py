"""The logits of a step on the CPU kernels, and the draw from them."""

import math
from array import array
from collections.abc import Sequence

from headrace_worker.engine.backends.cpu.kernels.draw import RECORD, draw_rows
from headrace_worker.engine.backends.cpu.kernels.ops import Batch
from headrace_worker.engine.backends.cpu.memory import Block
from headrace_worker.engine.backends.cpu.team import Program, Team
from headrace_worker.engine.paged.runner import HostStep
from headrace_worker.engine.sampling.draw import Draw, draw

_CLEAR = 1e-3  # far more than the kernel's arithmetic can differ from numpy's


class KernelLogits(HostStep):
    def __init__(self, team: Team, rows: int, vocab_size: int, width: int) -> None:
        self.pitch = width * 4 + 64
        self.block = Block(rows * self.pitch)
        super().__init__(self.block.floats.reshape(rows, -1)[:, :vocab_size])
        self._team = team
        self._program = Program(
            team, [draw_rows.op(Batch.ROWS, logits=self.block.address, pitch=self.pitch, width=width)]
        )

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
