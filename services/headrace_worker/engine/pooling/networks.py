"""Loads an embedding or reranking model onto the fastest network that works on its device."""

import gc
import logging
import os
from pathlib import Path
from typing import NamedTuple

from headrace_worker.engine.interface import one_line
from headrace_worker.engine.loading.checkpoint import Checkpoint
from headrace_worker.engine.loading.model_info import ModelInfo
from headrace_worker.engine.models.bert import plain_names
from headrace_worker.engine.models.precision import Precision
from headrace_worker.engine.pooling.decoder import PoolingDecoder
from headrace_worker.engine.pooling.engine import Network

log = logging.getLogger(__name__)


class Wanted(NamedTuple):
    checkpoint: Checkpoint
    info: ModelInfo
    modes: tuple[str, ...]  # of pooling
    context: int
    device: str
    threads: int
    weights: str  # the setting
    cache_dir: Path


def on_kernels(wanted: Wanted) -> tuple[Network, str] | None:
    """Return a network on our own kernels and the fingerprint of its code, or None, having logged why not."""
    reason = wanted.info.unsupported_reasons.get("kernels") or "they need a CPU or CUDA"
    if wanted.info.shape or wanted.info.encoder:
        try:
            if wanted.device == "cpu":
                return _on_cpu(wanted)
            if wanted.device.startswith("cuda"):
                return _on_cuda(wanted)
        except Exception as error:  # such as a processor without AVX2, or a GPU without Triton
            reason = one_line(error)
        gc.collect()  # its weights must leave the device before the next copy comes
    log.warning("our own kernels cannot run %s (%s); using the slower torch path", wanted.checkpoint.name, reason)
    return None


def _on_cpu(wanted: Wanted) -> tuple[Network, str]:
    from headrace_worker.engine.backends.cpu.encoder import CpuEncoder
    from headrace_worker.engine.backends.cpu.kernels.target import targets
    from headrace_worker.engine.backends.cpu.runner import CpuRunner, fingerprint_of
    from headrace_worker.engine.backends.cpu.team import team_for

    files, info, target = wanted.checkpoint.tensors(), wanted.info, targets()[0]
    if info.encoder:
        team, first_only = team_for(target, wanted.threads, wanted.cache_dir), wanted.modes == ("cls",)
        encoder = CpuEncoder(info.encoder, plain_names(files), team, wanted.context, first_only=first_only)
        return encoder, fingerprint_of(Precision(16), target)
    assert info.shape
    precision = Precision.of(wanted.weights, files.parameters())
    runner = CpuRunner(info.shape, files, precision=precision, threads=wanted.threads, cache_dir=wanted.cache_dir)
    return PoolingDecoder(runner, wanted.context, last_only=wanted.modes == ("lasttoken",)), runner.fingerprint


def _on_cuda(wanted: Wanted) -> tuple[Network, str]:
    os.environ.setdefault("TRITON_CACHE_DIR", str(wanted.cache_dir / "triton"))
    from headrace_worker.engine.backends.cuda.load import fingerprint_of, native_encoder, native_runner
    from headrace_worker.engine.backends.cuda.weights import CheckpointTensors
    from headrace_worker.engine.backends.torch.device import open_device

    files, info, device = wanted.checkpoint.tensors(), wanted.info, open_device(wanted.device, wanted.threads)
    if info.encoder:
        tensors, first_only = CheckpointTensors(plain_names(files).named), wanted.modes == ("cls",)
        encoder = native_encoder(info.encoder, tensors, device, wanted.context, first_only, wanted.cache_dir)
        return encoder, fingerprint_of(device)
    assert info.shape
    runner = native_runner(info.shape, CheckpointTensors(files.named), device, wanted.context, None, wanted.cache_dir)
    return PoolingDecoder(runner, wanted.context, last_only=wanted.modes == ("lasttoken",)), fingerprint_of(device)
