"""Loads an embedding or reranking model onto the fastest network that works on its device."""

import gc
import logging
import os

from headrace_worker.engine.interface import one_line
from headrace_worker.engine.models.bert import plain_names
from headrace_worker.engine.models.precision import Precision
from headrace_worker.engine.pooling.decoder import PoolingDecoder
from headrace_worker.engine.pooling.engine import Network
from headrace_worker.engine.pooling.plan import Plan

log = logging.getLogger(__name__)


def on_kernels(plan: Plan) -> tuple[Network, str] | None:
    """Return a network on our own kernels and the fingerprint of its code, or None, having logged why not."""
    if not (reason := plan.fallback_reason):
        try:
            return _on_cpu(plan) if plan.device == "cpu" else _on_cuda(plan)
        except Exception as error:  # such as a processor without AVX2, or a GPU without Triton
            reason = one_line(error)
        gc.collect()  # its weights must leave the device before the next copy comes
    log.warning("our own kernels cannot run %s (%s); using the slower torch path", plan.checkpoint.name, reason)
    return None


def on_torch(plan: Plan, scores: bool, trusted: bool) -> Network:
    from headrace_worker.engine.backends.torch.device import open_device
    from headrace_worker.engine.backends.torch.encoder import TorchEncoder

    device, types = open_device(plan.device, plan.threads), plan.info.takes_types
    return TorchEncoder(plan.checkpoint, device, scores=scores, takes_types=types, trust_remote_code=trusted)


def _on_cpu(plan: Plan) -> tuple[Network, str]:
    from headrace_worker.engine.backends.cpu.encoder import CpuEncoder
    from headrace_worker.engine.backends.cpu.kernels.target import targets
    from headrace_worker.engine.backends.cpu.runner import CpuRunner, fingerprint_of
    from headrace_worker.engine.backends.cpu.team import team_for

    files, info, target = plan.checkpoint.tensors(), plan.info, targets()[0]
    if info.encoder:
        team, first_only = team_for(target, plan.threads, plan.cache_dir), plan.modes == ("cls",)
        encoder = CpuEncoder(info.encoder, plain_names(files), team, plan.context, first_only=first_only)
        return encoder, fingerprint_of(Precision(16), target)
    assert info.shape
    precision = Precision.of(plan.weights, files.parameters())
    runner = CpuRunner(info.shape, files, precision=precision, threads=plan.threads, cache_dir=plan.cache_dir)
    return PoolingDecoder(runner, plan.context, last_only=plan.modes == ("lasttoken",)), runner.fingerprint


def _on_cuda(plan: Plan) -> tuple[Network, str]:
    os.environ.setdefault("TRITON_CACHE_DIR", str(plan.cache_dir / "triton"))
    from headrace_worker.engine.backends.cuda.load import fingerprint_of, native_encoder, native_runner
    from headrace_worker.engine.backends.cuda.weights import CheckpointTensors
    from headrace_worker.engine.backends.torch.device import open_device

    files, info, device = plan.checkpoint.tensors(), plan.info, open_device(plan.device, plan.threads)
    if info.encoder:
        tensors, first_only = CheckpointTensors(plain_names(files).named), plan.modes == ("cls",)
        encoder = native_encoder(info.encoder, tensors, device, plan.context, first_only, plan.cache_dir)
        return encoder, fingerprint_of(device)
    assert info.shape
    runner = native_runner(info.shape, CheckpointTensors(files.named), device, plan.context, None, plan.cache_dir)
    return PoolingDecoder(runner, plan.context, last_only=plan.modes == ("lasttoken",)), fingerprint_of(device)
