"""How many bits the CPU kernels hold each of a model's matrices in."""

from collections import Counter
from dataclasses import dataclass

BYTES_PER_WEIGHT = {16: 2.0, 8: 34 / 32, 4: 19 / 32}  # with what each group of 32 has beside its weights


@dataclass(frozen=True)
class Precision:
    bits: int = 16
    keeps_mixture: bool = False  # only the tensors that the checkpoint has in 4 bits are held so

    @classmethod
    def of(cls, setting: str, parameters: Counter[int]) -> "Precision":
        """Resolve `--weights` for a checkpoint with so many parameters of each number of bits."""
        bits = min(+parameters, default=16) if setting == "auto" else int(setting.removesuffix("bit"))
        return cls(bits, bits == 4 and (setting == "auto" or 2 * parameters[4] > parameters.total()))

    @property
    def name(self) -> str:
        return f"{self.bits}bit" + "-mixed" * self.keeps_mixture

    def bits_for(self, stored: int, *, output: bool = False) -> int:
        """Choose for one tensor. The output layer is never rounded down to 4 bits: its errors go straight to logits."""
        return 8 if self.bits == 4 and stored > 4 and (self.keeps_mixture or output) else self.bits
