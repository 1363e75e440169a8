"""The parity check: whether a forward pass of ours agrees with plain transformers on a miniature of the model."""

import copy
import tempfile
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from headrace_worker.engine.backends.parity import PAGES, disagreement, parity_logits, sample_sequences
from headrace_worker.engine.backends.torch.runner import TorchRunner
from headrace_worker.engine.interface import Unfit, one_line
from headrace_worker.engine.loading.inspection.family import llama_shape, require_static_rope
from headrace_worker.engine.loading.model_info import ForwardPass, InspectionRequest
from headrace_worker.engine.paged.runner import ModelRunner
from headrace_worker.engine.sampling.draw import Floats

# The largest difference in a logit, as a share of the logits' standard deviation. The kernels' rounding grows
# with the model's width, to about 0.01 at 4,096.
TOLERANCE: dict[ForwardPass, float] = {"kernels": 5e-2, "portable": 1e-3}

VOCABULARY = 256
_WINDOW = 11
_WINDOWS = (
    "sliding_window",
    "sliding_window_size",
    "window_size",
    "attention_window_size",
    "attention_chunk_size",
    "keep_window_size",
    "index_topk",
)
_WIDTHS = (
    "intermediate_size",
    "intermediate_size_mlp",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "ffn_dim",
)
_WIDTH = 64
_MOST_PARAMETERS = 1_000_000_000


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
    from headrace_worker.engine.models.precision import Precision
    from headrace_worker.engine.models.weights import WeightFiles

    file = Path(folder, "model.safetensors")
    save_file({name: weight.detach().bfloat16() for name, weight in small.named_parameters()}, file)
    return CpuRunner(
        llama_shape(small.config),
        WeightFiles([file]),
        precision=Precision(16),
        threads=1,
        cache_dir=Path(request.cache_dir),
    )


def miniature(config: Any, *, trust_remote_code: bool) -> Any:
    """Build a small random copy of a model, in which a fault in attention shows within a few dozen tokens.

    Heads, hidden size and RoPE stay; depth, windows, vocabulary and feed-forward widths shrink.
    """
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            _shrink(part)
    _shrink(config)

    def build() -> Any:
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=trust_remote_code
        )

    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in build().parameters())
    if size > _MOST_PARAMETERS:
        raise Unfit(f"even a shrunken copy has {size:,} parameters, too many to check")
    model = build().eval()
    randomise(model)
    return model


@torch.no_grad()
def randomise(model: torch.nn.Module, seed: int = 0) -> None:
    """Fill a model with random weights that show faults, and are exact in bfloat16.

    The usual small weights make attention almost uniform, and zero biases or unit norms hide their own absence.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() > 1:
            values *= parameter.shape[-1] ** -0.5
        else:
            values = values * 0.2 + (0 if name.endswith("bias") else 1)
        parameter.copy_(values.bfloat16())


def _shrink(config: Any) -> None:
    settings = vars(config)
    if depth := getattr(config, "num_hidden_layers", 0):
        lists = {name: value for name, value in settings.items() if isinstance(value, list) and len(value) == depth}
        lists.pop("eos_token_id", None)
        kept = _distinct_layers(list(lists.values()), depth)
        settings.update({name: [value[layer] for layer in kept] for name, value in lists.items()})
        config.num_hidden_layers = len(kept)
    for names, most in ((_WINDOWS, _WINDOW), (_WIDTHS, _WIDTH), (("vocab_size",), VOCABULARY)):
        for name in names:
            if isinstance(settings.get(name), int):
                settings[name] = min(settings[name], most)
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        if isinstance(settings.get(name), int):
            settings[name] = min(settings[name], VOCABULARY - 1)


def _distinct_layers(lists: list[list[Any]], depth: int) -> list[int]:
    """Choose the layers to keep: the first of each kind, and at least two."""
    firsts: dict[str, int] = {}
    for layer in range(depth):
        firsts.setdefault(repr([values[layer] for values in lists]), layer)
    return sorted(firsts.values()) if len(firsts) > 1 else list(range(min(depth, 2)))
