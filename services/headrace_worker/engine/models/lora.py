"""Merges a LoRA adapter, as PEFT saves it, into its base model's tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.models.understood import require_understood
from headrace_worker.engine.models.weights import ALL, Computed, StorageFormat, Stored, Weight, widened

# These are applied here, show in the tensors, or matter only in training.
_HARMLESS = """base_model_name_or_path revision r lora_alpha rank_pattern alpha_pattern use_rslora use_dora
fan_in_fan_out target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias
ensure_weight_tying lora_dropout inference_mode auto_mapping peft_version megatron_core qalora_group_size eva_config
runtime_config"""
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "FEATURE_EXTRACTION"),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base's weights too
}
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings)\.")
_HEAD = "lm_head.weight"
_WRAPPERS = ("base_model", "base_layer", "model", "language_model", "transformer")
_FACTOR_BITS = 20  # two such integers, summed over a rank of up to 8,192, fit into a float64


def require_plain_lora(settings: dict[str, Any]) -> None:
    try:
        require_understood("adapter", {"peft_type": None} | settings, _HARMLESS, _ALLOWED)
    except LoadError as error:
        raise LoadError(f"{error}; merge it with PEFT's merge_and_unload, and give the saved folder") from error


def config_changes(adapter: Mapping[str, Stored]) -> dict[str, Any]:
    """Return what changes in config.json if the adapter trains the embedding or the output layer, or adds tokens."""
    ends = {name: it for name, it in adapter.items() if _EMBEDDING.search(name) or ".lm_head." in name}
    sizes = [it.shape[0] for name, it in ends.items() if len(it.shape) == 2 and not _FACTOR.fullmatch(name)]
    return ({"tie_word_embeddings": False} if ends else {}) | ({"vocab_size": sizes[0]} if sizes else {})


def merged(base: Mapping[str, Weight], adapter: Mapping[str, Stored], settings: dict[str, Any]) -> dict[str, Weight]:
    """Return the base's tensors with the adapter's changes. Raises LoadError for a tensor that does not fit."""
    tensors, names = dict(base), {_plain(name): name for name in base}
    if config_changes(adapter) and _HEAD not in names:  # they were one tensor, and are now trained apart
        for name in filter(_EMBEDDING.search, base):
            names[_HEAD], tensors[_HEAD] = _HEAD, base[name]
    layers: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, array in adapter.items():
        factor = _FACTOR.fullmatch(name)
        own = names.get(_plain(f"{factor[1]}.weight" if factor else name))
        if not own or array.dtype not in StorageFormat.__members__:
            raise LoadError(f"its tensor {name} ({array.dtype}) fits nothing in its base; check that it is the base")
        if factor:
            layers[factor[1]][factor[2]] = array
            continue
        resizable = bool(_EMBEDDING.search(own) or _plain(own) == _HEAD)
        if array.shape[resizable:] != tensors[own].shape[resizable:]:
            raise LoadError(f"its tensor {name} is {list(array.shape)}, and its base's is {list(tensors[own].shape)}")
        tensors[own] = array
    for layer, factors in layers.items():
        own = names[_plain(f"{layer}.weight")]
        tensors[own] = _merge(layer.removeprefix("base_model.model."), tensors[own], factors, settings)
    return tensors


def _plain(name: str) -> str:
    """Drop the parts of a name that differ between a checkpoint, transformers' modules and PEFT's."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _merge(layer: str, base: Weight, factors: dict[str, Stored], settings: dict[str, Any]) -> Computed:
    lengths = factors.pop("magnitude_vector", None)  # DoRA's: one for each row
    down, up = (factors.get(it) or factors.get(f"embedding_{it}") for it in "AB")
    transposed = "embedding_A" in factors or bool(settings.get("fan_in_fan_out"))
    if not (down and up and len(down.shape) == len(up.shape) == 2 and 0 < down.shape[0] == up.shape[1]):
        raise LoadError(f"its layer {layer} lacks a lora_A and a lora_B of one rank")
    if (size := (up.shape[0], down.shape[1])) != (base.shape[::-1] if transposed else base.shape):
        raise LoadError(f"its layer {layer} is {list(size)}, and its base's is {list(base.shape)}; check the base")
    if bool(lengths) != bool(settings.get("use_dora")) or (lengths and (transposed or lengths.shape != size[:1])):
        raise LoadError(f"its layer {layer} is DoRA of a kind that is not understood; merge it with PEFT")
    scale = _scale(layer, down.shape[0], settings)

    def read(rows: slice) -> NDArray[np.float32]:
        left, right = widened(up.read(ALL)), widened(down.read(ALL))
        left, right = (right.T, left.T) if transposed else (left, right)
        values = _rounded(left[rows], 1) @ _rounded(right, 0)
        values *= scale
        values += widened(base.read(rows))
        if lengths:
            values *= widened(lengths.read(rows))[:, None] / np.linalg.norm(values, axis=1, keepdims=True)
        return values.astype(np.float32)

    return Computed(read, base.shape, max(base.bits, 8))


def _scale(layer: str, rank: int, settings: dict[str, Any]) -> float:
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        alpha = float(next(own, settings.get("lora_alpha", 8)))
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise LoadError(f"its lora_alpha or alpha_pattern is damaged: {one_line(error)}") from error


def _rounded(factor: NDArray[np.float32], axis: int) -> NDArray[np.float64]:
    """Round a factor so that its product is exact.

    A matrix product sums in an order that depends on the processor and the threads. Without rounding errors the order
    does not matter, so every host merges the same weights, and can take over another's answers.
    """
    shift = _FACTOR_BITS - np.frexp(np.abs(factor).max(axis, keepdims=True))[1]
    return np.asarray(np.ldexp(np.rint(np.ldexp(factor.astype(np.float64), shift)), -shift))
