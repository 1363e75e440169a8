"""Recognises the Llama family, which our own kernels run on a CPU and on CUDA."""

from typing import Any

from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from headrace_worker.engine.interface import Unfit
from headrace_worker.engine.models.config import LlamaShape

FAMILY = ("llama", "mistral", "qwen2", "qwen3")


def llama_shape(config: Any) -> LlamaShape:
    """Read the shape of a model of the Llama family. Raises Unfit, with the reason, for any other."""
    if config.model_type not in FAMILY:
        raise Unfit(f"{config.model_type} is not of the Llama family")
    if config.hidden_act not in ("silu", "swish"):
        raise Unfit(f"its activation is {config.hidden_act}, not silu")
    if getattr(config, "quantization_config", None):
        raise Unfit("its weights are quantized")
    require_static_rope(config)
    rotary = LlamaRotaryEmbedding(config)
    return LlamaShape(
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        windows=_windows(config),
        inv_freq=tuple(rotary.inv_freq.tolist()),
        rope_scale=float(rotary.attention_scaling),
        tied=config.tie_word_embeddings,
    )


def require_static_rope(config: Any) -> None:
    """Raise Unfit if RoPE depends on the batch. Dynamic RoPE passes: it changes only beyond the model's context."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # some models have a set for each type of layer
        longrope = isinstance(parameters, dict) and parameters.get("rope_type") == "longrope"
        if longrope and parameters["short_factor"] != parameters["long_factor"]:
            raise Unfit("its longrope frequencies depend on the longest sequence in the batch")


def _windows(config: Any) -> tuple[int, ...]:
    window = 0 if config.model_type == "llama" else config.sliding_window or 0
    if config.model_type in ("qwen2", "qwen3"):
        return tuple(window if kind == "sliding_attention" else 0 for kind in config.layer_types)
    return (window,) * int(config.num_hidden_layers)
