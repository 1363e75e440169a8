"""A small random copy of a model, in which a fault in attention shows within a few dozen tokens."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from headrace_worker.engine.interface import Unfit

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


def miniature(config: Any, *, trust_remote_code: bool) -> Any:
    """Build the copy. Heads, hidden size and RoPE stay; depth, windows, vocabulary and feed-forward widths shrink."""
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
