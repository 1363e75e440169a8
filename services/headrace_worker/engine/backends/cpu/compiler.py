"""Compiles the kernels for this processor, once, and keeps the object file."""

import hashlib
import logging
import os
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding, ir

from headrace_worker.engine.backends.cpu.kernels import attention, dispatch, draw, fixed, four_bit, linear
from headrace_worker.engine.backends.cpu.kernels.target import Target

log = logging.getLogger(__name__)

_KERNELS = (
    *(fixed.pack, fixed.embed, fixed.quantise, linear.linear, fixed.layer_norm),
    *(four_bit.pack_strip, four_bit.embed_codes, four_bit.quantise_groups),
    *(attention.rotate_and_store, attention.attend, draw.draw_rows),
)


@cache
def source_digest() -> str:
    here, engine = Path(__file__), Path(__file__).parents[2]
    imported = "sampling/draw.py", "models/weights.py", "models/precision.py"  # the kernels use their constants
    sources = [*sorted(here.parent.glob("kernels/*.py")), *(engine / name for name in imported), here]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]


class Compiled:
    def __init__(self, target: Target, cache_dir: Path) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.initialize_native_asmparser()
        triple = binding.get_process_triple()
        key = repr((source_digest(), target.name, triple, binding.llvm_version_info))
        path = cache_dir / "kernels" / f"{target.name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.o"
        machine = binding.Target.from_triple(triple).create_target_machine(
            features=",".join(f"+{feature}" for feature in target.features), opt=3, jit=True
        )
        code = _read(path) or _keep(path, _compile(target, machine))
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))


def _compile(target: Target, machine: Any) -> bytes:
    log.info("compiling the CPU kernels for %s", target.name)
    module = ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    linear.emit_tiles(module, target)
    attention.emit_tiles(module, target)
    dispatch.emit(module, target)
    for kernel in _KERNELS:
        kernel.emit(module, target)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(parsed, builder)
    return bytes(machine.emit_object(parsed))


def _read(path: Path) -> bytes | None:
    """Read a cached object file. Returns None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[:-32] if hashlib.sha256(stored[:-32]).digest() == stored[-32:] else None


def _keep(path: Path, code: bytes) -> bytes:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(code + hashlib.sha256(code).digest())
        partial.replace(path)
    except OSError as error:
        log.warning("the kernels will be compiled again at the next start: %s; see --cache-dir", error)
    return code
