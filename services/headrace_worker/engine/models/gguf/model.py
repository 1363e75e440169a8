"""Translates a GGUF model of the Llama family into transformers' configuration and tensors."""

import re
from collections.abc import Sequence
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.interface import LoadError
from headrace_worker.engine.models.gguf.header import Header, TensorInfo
from headrace_worker.engine.models.weights import Computed, StorageFormat, Stored, Weight

ROPE_FACTORS = "rope_freqs.weight"  # Llama 3's: a divisor for each rotary frequency

_ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral's files say llama
_FOUR_BIT = ("Q4_0", "Q4_1", "Q4_K")
_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_BLOCK_LAYERS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_YARN = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# llama.cpp does not use these for the family either.
_UNUSED = ("vocab_size", "rope.scaling.finetuned", "attention.sliding_window", "tensor_data_layout")


def architecture_of(header: Header) -> str:
    architecture = header.metadata.get("general.architecture")
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise LoadError(f"it is a GGUF file of the type {kind}; give the file of a whole model")
    if architecture not in _ARCHITECTURES:
        raise LoadError(
            f"its architecture is {architecture}, and GGUF is read only for {', '.join(_ARCHITECTURES)}; "
            "use its safetensors checkpoint, or put --engine remote in front of llama.cpp"
        )
    return str(architecture)


def config_of(header: Header, rope_factors: Sequence[float]) -> dict[str, Any]:
    """Make the model's config.json. Raises LoadError for a setting that would be lost."""
    architecture, tensors = architecture_of(header), header.tensors
    own = f"{architecture}."
    left = {key.removeprefix(own): value for key, value in header.metadata.items() if key.startswith(own)}
    for key in _SIZES:
        if not isinstance(left.get(key), int | float) or left[key] <= 0:
            raise LoadError(f"its {own}{key} is {left.get(key)}, and must be one positive number")
    if "token_embd.weight" not in tensors:
        raise LoadError("it has no tensor token_embd.weight")
    config = {name: left.pop(key) for key, name in _SIZES.items()}
    heads = config["num_attention_heads"]
    head_dim = left.pop("attention.key_length", config["hidden_size"] // heads)
    config |= {
        "model_type": architecture,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": left.pop("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": _rope(left, config["max_position_embeddings"], rope_factors),
    }
    assumed = {"attention.value_length": head_dim, "rope.dimension_count": head_dim, "attention.causal": True}
    for key, value in left.items():
        if key not in _UNUSED and value != assumed.get(key, 0):
            raise LoadError(f"its setting {own}{key} = {value} is not understood; use its safetensors checkpoint")
    return config


def _rope(left: dict[str, Any], context: int, factors: Sequence[float]) -> dict[str, Any]:
    """Take the rotary settings out of `left`. What stays there is refused."""
    rope = {"rope_type": "default", "rope_theta": left.pop("rope.freq_base", 10000.0)}
    kind = left.get("rope.scaling.type", "linear")
    if factors:  # LongRoPE is transformers' way to give each frequency a divisor; with equal lists it never switches
        rope |= {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
        return rope | {"original_max_position_embeddings": context, "factor": 1.0, "attention_factor": 1.0}
    if kind in ("none", "linear", "yarn"):
        left.pop("rope.scaling.type", None)
        factor = left.pop("rope.scaling.factor", 0) or left.pop("rope.scale_linear", 0)
        yarn = {name: left.pop(key) for key, name in _YARN.items() if key in left}
        if factor and kind != "none":
            rope |= {"rope_type": kind, "factor": factor}
            rope |= {"original_max_position_embeddings": context} | yarn if kind == "yarn" else {}
    return rope


def tensors_of(header: Header, config: dict[str, Any]) -> dict[str, Weight]:
    """Return the tensors under transformers' names. Raises LoadError for one that is not understood."""
    tensors = {}
    for name, info in header.tensors.items():
        if name != ROPE_FACTORS:
            # llama.cpp rotates a Llama's neighbouring rows, where transformers pairs the two halves of a head.
            paired = config["model_type"] == "llama" and re.search(r"\.attn_[qk]\.", name)
            tensors[_renamed(name, config)] = _weight(name, info, config["head_dim"] if paired else 0)
    return tensors


def _renamed(name: str, config: dict[str, Any]) -> str:
    if found := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name):
        block, layer, part = found.groups()
        if block is None and layer in _LAYERS and part == "weight":
            return f"{_LAYERS[layer]}.weight"
        fits = not layer.endswith(("q_norm", "k_norm")) or config["model_type"] == "qwen3"
        if block and layer in _BLOCK_LAYERS and fits and not name.endswith("norm.bias"):
            return f"model.layers.{block}.{_BLOCK_LAYERS[layer]}.{part}"
    raise LoadError(f"its tensor {name} is not understood; use its safetensors checkpoint")


def _weight(name: str, info: TensorInfo, paired_head: int) -> Weight:
    kind, plain = info.kind, info.kind.name in StorageFormat.__members__
    if plain:
        stored = Stored(info.path, info.start, kind.name, info.shape)
    else:
        stored = Stored(info.path, info.start, "U8", (*info.shape[:-1], info.row_bytes))
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            raise LoadError(f"its tensor {name} is {kind.name}, which cannot be read; choose another file") from None
        if len(info.shape) != 2:
            raise LoadError(f"its tensor {name} is quantized, and is no matrix; choose another file")
    if paired_head and (paired_head % 2 or info.shape[0] % paired_head):
        raise LoadError(f"its tensor {name} has {info.shape[0]} rows, which are not heads of {paired_head}")
    order = np.arange(info.shape[0]).reshape(-1, paired_head // 2, 2).swapaxes(1, 2).ravel() if paired_head else None

    def read(rows: slice) -> NDArray[Any]:
        values = stored.read(rows) if order is None else stored.read()[order[rows]]
        return values if plain else gguf.dequantize(values, kind)

    return Computed(read, info.shape, 16 if plain else 4 if kind.name in _FOUR_BIT else 8)
