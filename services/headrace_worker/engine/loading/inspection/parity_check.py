"""The parity check: whether a forward pass of ours agrees with plain transformers on a miniature of the model."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from headrace_worker.engine.backends.parity import PAGES, disagreement, parity_logits, sample_sequences
from headrace_worker.engine.backends.torch.runner import TorchRunner
from headrace_worker.engine.interface import Unfit, one_line
from headrace_worker.engine.loading.inspection.family import llama_shape, require_static_rope
from headrace_worker.engine.loading.inspection.miniature import miniature
from headrace_worker.engine.loading.model_info import ForwardPass, InspectionRequest
from headrace_worker.engine.paged.runner import ModelRunner
from headrace_worker.engine.sampling.draw import Floats

# The largest difference in a logit, as a share of the logits' standard deviation. The kernels' rounding grows
# with the model's width, to about 0.01 at 4,096.
TOLERANCE: dict[ForwardPass, float] = {"kernels": 5e-2, "portable": 1e-3}


def unsupported_reasons(config: Any, request: InspectionRequest) -> dict[ForwardPass, str]:
    """Try each forward pass that was asked for, and return the reason for each that fails."""

    @cache
    def reference() -> tuple[Any, list[list[int]], Floats]:
        model = miniature(config, trust_remote_code=request.trust_remote_code)
        sequences = sample_sequences(model.config.get_text_config(decoder=True).vocab_size)
        return model, sequences, plain_logits(model, sequences)

    def attempt(forward: ForwardPass) -> None:
        require_static_rope(config.get_text_config(decoder=True))
        if forward == "kernels":
            llama_shape(config)
        small, sequences, expected = reference()
        with tempfile.TemporaryDirectory() as folder:
            model = _on_kernels(small, folder, request) if forward == "kernels" else TorchRunner(small)
            with closing(model):
                model.allocate(PAGES)
                error = disagreement(parity_logits(model, sequences), expected)
        if not error <= TOLERANCE[forward]:
            raise Unfit(f"on a small random copy, the logits differ from transformers' by {error:.2g} of their spread")

    found = {}
    for forward in request.passes:
        try:
            attempt(forward)
        except (MemoryError, OSError):
            raise  # this is about the host, and must not be cached as a fault of the model
        except Exception as error:
            found[forward] = one_line(error)
    return found


@torch.inference_mode()
def plain_logits(model: Any, sequences: Sequence[Sequence[int]]) -> Floats:
    rows = [model(torch.tensor([tokens]), use_cache=False).logits[0].float().numpy() for tokens in sequences]
    return np.concatenate(rows)


def _on_kernels(small: Any, folder: str, request: InspectionRequest) -> ModelRunner:
    from headrace_worker.engine.backends.cpu.runner import CpuRunner

    file = Path(folder, "model.safetensors")
    save_file({name: weight.detach().bfloat16() for name, weight in small.named_parameters()}, file)
    return CpuRunner(llama_shape(small.config), [file], eight_bit=False, threads=1, cache_dir=Path(request.cache_dir))
