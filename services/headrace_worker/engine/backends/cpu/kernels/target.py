"""What differs between processors: the size of the register tiles, and the instruction for integer products."""

import ctypes
import sys
from dataclasses import dataclass

from llvmlite import binding

from headrace_worker.engine.backends.cpu.kernels.ir import INT, INTS, LANES, SHORT, Code, Type, Value, vector
from headrace_worker.engine.interface import LoadError

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_PAIRS = "llvm.x86.avx512.pmaddw.d.512", "llvm.x86.avx512.pmaddubs.w.512"
_FEWEST_AMX_ROWS = 33


@dataclass(frozen=True)
class Target:
    name: str
    features: tuple[str, ...]
    rows: int  # of a register tile
    vectors: int  # of a register tile: 1 or 2
    pairs: str = ""  # the intrinsic that multiplies 16-bit integers and adds neighbours
    byte_pairs: str = ""  # the same for unsigned bytes by signed ones
    pair_lanes: int = LANES

    @property
    def has_amx(self) -> bool:
        return "amx-int8" in self.features

    def uses_amx(self, rows: Value, groups: Value) -> Value:
        """Whether a product is AMX's. It takes groups in twos, and few rows do not repay its splitting of weights."""
        return (rows >= _FEWEST_AMX_ROWS) & (groups % 2).equals(0)

    @property
    def sums(self) -> Type:
        """The type of an accumulator. Without a `pairs` instruction, neighbours stay apart until `gather`."""
        return INTS if self.pairs else vector(INT, 2 * LANES)

    def add_products(self, code: Code, sums: Value, left: Value, right: Value) -> Value:
        """Multiply 32 shorts by 32 others, and add the products to `sums`."""
        if "avx512vnni" in self.features:  # LLVM would split its own instruction in two, for latency
            return code.assembly("vpdpwssd $3, $2, $0", "=v,0,v,v", sums, left.view(INTS), right.view(INTS))
        if not self.pairs:
            return sums + left.to(self.sums) * right.to(self.sums)
        return sums + self._by_register(code, self.pairs, vector(INT, self.pair_lanes), left, right)

    def gather(self, sums: Value) -> Value:
        return sums if self.pairs else sums.pick(range(0, 2 * LANES, 2)) + sums.pick(range(1, 2 * LANES, 2))

    @property
    def byte_sums(self) -> Type:
        """The type of an accumulator for 4-bit weights. A group's products, two at a time, just fit in 16 bits."""
        return INTS if "avx512vnni" in self.features else vector(SHORT, (2 if self.pairs else 4) * LANES)

    def add_byte_products(self, code: Code, sums: Value, codes: Value, activations: Value) -> Value:
        """Multiply 64 codes of 4 bits by 64 signed bytes, and add the products to `sums`."""
        if "avx512vnni" in self.features:
            return code.assembly("vpdpbusd $3, $2, $0", "=v,0,v,v", sums, codes.view(INTS), activations.view(INTS))
        if not self.pairs:
            return sums + codes.to(self.byte_sums) * activations.to(self.byte_sums)
        return sums + self._by_register(code, self.byte_pairs, vector(SHORT, 2 * self.pair_lanes), codes, activations)

    def gather_bytes(self, code: Code, sums: Value) -> Value:
        """Reduce such an accumulator to one integer for each of 16 outputs."""
        if "avx512vnni" in self.features:
            return sums
        if not self.pairs:
            sums = sums.pick(range(0, 4 * LANES, 2)) + sums.pick(range(1, 4 * LANES, 2))
        return self.gather(self.add_products(code, code.constant(self.sums, 0), sums, code.constant(sums.type, 1)))

    def _by_register(self, code: Code, intrinsic: str, result: Type, left: Value, right: Value) -> Value:
        """Call an intrinsic on 64 bytes, in two halves where registers hold 32."""
        size = 2 * result.count
        lanes = [range(start, start + size) for start in range(0, left.type.count, size)]
        parts = [code.call(intrinsic, result, left.pick(part), right.pick(part)) for part in lanes]
        return parts[0].pick(range(left.type.count // 2), parts[-1])


_X86 = (
    Target("amx", (*_AVX512, "avx512vnni", "amx-tile", "amx-int8"), 12, 2, *_AVX512_PAIRS),
    Target("avx512-vnni", (*_AVX512, "avx512vnni"), 12, 2, *_AVX512_PAIRS),
    Target("avx512", _AVX512, 12, 2, *_AVX512_PAIRS),
    Target("avx2", _AVX2, 5, 1, "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pmadd.ub.sw", 8),
    Target("generic", _AVX2, 3, 1),  # the code that Arm runs, so that it is tested here too
)
_ARM = (Target("generic", (), 3, 1),)


def _permit_amx() -> bool:
    """Ask Linux to save this process's tile registers. Until it agrees, an AMX instruction is illegal."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data)


def targets() -> list[Target]:
    """List the targets that this processor can run, the fastest first. Raises LoadError if there is none."""
    machine = binding.get_process_triple().partition("-")[0]
    found = list(_ARM) if machine in ("aarch64", "arm64") else []
    if machine == "x86_64":
        features = binding.get_host_cpu_features()
        found = [target for target in _X86 if all(map(features.get, target.features))]
        found = [target for target in found if not target.has_amx or _permit_amx()]
    if not found:
        raise LoadError("the CPU kernels need an x86-64 processor with AVX2, or a 64-bit Arm one")
    return found
