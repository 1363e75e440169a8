"""Builds a runner on the Triton kernels, and has it prove itself. Whatever raises here leaves a slower path."""

import logging
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from headrace_worker.engine.backends.cuda import check, graphs
from headrace_worker.engine.backends.cuda.batch import shapes_up_to
from headrace_worker.engine.backends.cuda.decoder import Decoder
from headrace_worker.engine.backends.cuda.encoder import CudaEncoder
from headrace_worker.engine.backends.cuda.linear import Linear, Method, candidates, fastest
from headrace_worker.engine.backends.cuda.llama import Llama
from headrace_worker.engine.backends.cuda.runner import CHECK_TOKENS, STEP_TOKENS, CudaRunner, ForwardPass, room_for
from headrace_worker.engine.backends.cuda.weights import CheckpointTensors, Tensors, Weights
from headrace_worker.engine.backends.parity import disagreement, parity_logits, sample_sequences
from headrace_worker.engine.backends.torch.device import precision
from headrace_worker.engine.backends.torch.runner import TorchRunner
from headrace_worker.engine.disk_cache import digest_of, disk_cached, file_digest
from headrace_worker.engine.interface import Unfit
from headrace_worker.engine.models.config import BertShape, LlamaShape
from headrace_worker.engine.paged.runner import Proof

log = logging.getLogger(__name__)

_REPLAY_TOLERANCE = 0.05  # a replay runs the very kernels that it captured, so it should differ by nothing


def native_runner(
    shape: LlamaShape, tensors: Tensors, device: torch.device, context: int, step_tokens: int | None, cache_dir: Path
) -> CudaRunner:
    step_tokens = step_tokens or STEP_TOKENS
    with torch.cuda.device(device if device.type == "cuda" else -1):
        weights = Weights(shape, tensors, precision(device), device)
        check.check_product(weights.blocks[0].qkv)
        model = Llama(shape, weights, max(context, CHECK_TOKENS), room_for(step_tokens))
        runner = _checked(model, step_tokens)
        if device.type == "cuda":  # the interpreter's times mean nothing
            model.methods = tune(model.products(shapes_up_to(step_tokens)), torch.cuda.get_device_name(), cache_dir)
    return runner


def native_encoder(
    shape: BertShape, tensors: CheckpointTensors, device: torch.device, context: int, first_only: bool, cache_dir: Path
) -> CudaEncoder:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        encoder = CudaEncoder(shape, tensors, device, context, first_only=first_only)
        products = encoder.products()
        check.check_product(next(iter(products.values()))[1][0])
        if device.type == "cuda":
            encoder.methods = tune(products, torch.cuda.get_device_name(), cache_dir)
    return encoder


def decoder_runner(portable: TorchRunner, context: int, step_tokens: int | None, takes_embeddings: bool) -> CudaRunner:
    step_tokens = step_tokens or STEP_TOKENS
    with torch.cuda.device_of(portable.samples[0].key):
        model = Decoder(portable, max(context, CHECK_TOKENS), room_for(step_tokens), takes_embeddings)
        return _checked(model, step_tokens)


def tune(products: Mapping[str, tuple[int, Sequence[Linear]]], gpu: str, cache_dir: Path) -> dict[str, Method]:
    """Choose each product's method. A cached choice is not timed again, but has to show its bits again."""

    def time_all() -> dict[str, Method]:
        log.info("timing the kernels for %d matrix products on this %s; later starts skip this", len(products), gpu)
        return {kind: fastest(rows, alike, candidates(rows, alike[0])) for kind, (rows, alike) in products.items()}

    key = digest_of(gpu, _software(), sorted(products))
    chosen: dict[str, Method] = disk_cached(cache_dir / "tuning", key, dict[str, Method], time_all)
    return {kind: fastest(rows, alike, [chosen[kind]]) for kind, (rows, alike) in products.items()}


def prove(runner: CudaRunner, *, with_tower: bool = False) -> Proof:
    """Capture and check the graphs of a runner that has its pages, and see whether its bits depend on the batch."""
    if graphs.can_capture(runner.device):
        sequences = sample_sequences(runner.model.vocab_size)
        expected = parity_logits(runner, sequences)
        runner.capture()
        if not (error := disagreement(parity_logits(runner, sequences), expected)) <= _REPLAY_TOLERANCE:
            runner.discard_graphs(f"a replay's logits differ by {error:.2g} of their spread")
    no_graphs = runner.fallback_reason and f"it has no CUDA graphs: {runner.fallback_reason}"
    if not isinstance(runner.model, Llama):
        return Proof("", "transformers' modules sum in an order that depends on the batch", no_graphs)
    if reason := check.other_bits(runner):
        return Proof("", reason, no_graphs)
    return Proof(fingerprint_of(runner.device, with_tower=with_tower), "", no_graphs)


def fingerprint_of(device: torch.device, *, with_tower: bool = False) -> str:
    hardware: list[object] = []
    if device.type == "cuda":
        hardware.append(torch.cuda.get_device_capability(device))
        # A tower runs on cuBLAS, whose order of summation follows the very model of GPU.
        hardware += [torch.cuda.get_device_name(device), version("transformers")] * with_tower
    return digest_of(hardware, _software())


def _checked(model: ForwardPass, step_tokens: int) -> CudaRunner:
    attention = model.attention
    check.check_attention(attention)
    check.check_sampler(model.vocab_size, model.logit_columns, attention.dtype, attention.device)
    runner = CudaRunner(model, step_tokens)
    runner.allocate(0)
    if not np.isfinite(parity_logits(runner, sample_sequences(model.vocab_size))).all():
        raise Unfit("a trial step gave logits that are not finite")
    return runner


def _software() -> list[object]:
    """All the code that decides the bits."""
    sources = [file_digest(file) for file in sorted(Path(__file__).parent.glob("**/*.py"))]
    return [sources, str(torch.__version__), torch.version.cuda, version("triton")]
