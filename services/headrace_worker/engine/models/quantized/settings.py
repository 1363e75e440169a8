"""Reads each quantizer's settings into one description of how a layer is stored."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.models.understood import require_understood

Settings = dict[str, Any]


class Layout(NamedTuple):
    """How a matrix is stored. Each weight is (code - zero) * scale."""

    packing: Literal["none", "awq", "gptq", "gptq_v2", "compressed"]  # of the codes into 32-bit words
    bits: int = 8
    block: tuple[int, int] = (0, 0)  # the rows and columns that share a scale, where 0 is all; a row may have its own
    shuffled: bool = False  # a column's group is listed, and is not that of its neighbours
    targets: tuple[str, ...] = ()  # the layers it is for, where a checkpoint has several layouts


def layouts_of(settings: Any) -> list[Layout]:
    """Read a `quantization_config`. Returns nothing for a method that is left to transformers. Raises LoadError."""
    try:
        reader = _READERS.get(str(settings.get("quant_method")).lower())
        return reader(settings) if reader else []
    except LoadError as error:
        raise LoadError(f"{error}; use another quantization, or the 16-bit checkpoint") from error
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise LoadError(f"its quantization settings are damaged: {one_line(error)}") from error


def layout_for(layer: str, layouts: list[Layout]) -> Layout:
    """Choose as compressed-tensors does: by a layer's name, then by a pattern, then by its class."""
    ways: tuple[Callable[[str], Any], ...] = (
        lambda target: target == layer,
        lambda target: target.startswith("re:") and re.match(target[3:], layer),
        lambda target: target == ("Embedding" if "embed" in layer else "Linear"),
    )
    for found in (it for way in ways for it in layouts if len(layouts) == 1 or any(map(way, it.targets))):
        return found
    raise LoadError(f"its layer {layer} is quantized, and its quantization settings do not say how")


def _fp8(settings: Settings) -> list[Layout]:
    harmless = "quant_method activation_scheme activation_scale_ub weight_block_size dequantize"
    harmless += " ignored_layers modules_to_not_convert modules_to_convert"
    allowed = {"fmt": ("e4m3", "e5m2"), "scale_fmt": (None, "float", "ue8m0"), "expert_dtype": (None, "fp8")}
    require_understood("FP8", settings, harmless, allowed)
    return [Layout("none", block=_block(*settings.get("weight_block_size") or (0, 0)))]


def _modelopt(settings: Settings) -> list[Layout]:
    settings = settings.get("quantization", settings)  # as hf_quant_config.json has them
    harmless = "quant_method producer config_groups ignore exclude_modules group_size kv_cache_scheme"
    allowed = {"quant_algo": ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), "kv_cache_quant_algo": (None, "FP8")}
    require_understood("ModelOpt", {"quant_algo": None} | settings, harmless, allowed)
    side = (settings.get("group_size") or 128) if settings["quant_algo"] == "FP8_PB_WO" else 0
    return [Layout("none", block=_block(side, side))]


# Which layers were quantized shows in the tensors. The rest is how it was done, or which kernels to use.
_GPTQ_NOTES = """quant_method method group_size desc_act static_groups sym lm_head meta modules_to_not_convert
modules_in_block_to_quantize block_name_to_quantize module_name_preceding_first_block act_group_aware true_sequential
damp_percent damp_auto_increment dataset tokenizer batch_size model_seqlen pad_token_id cache_block_outputs mse
model_name_or_path model_file_base_name backend use_cuda_fp16 use_exllama disable_exllama exllama_config pack_impl
max_input_length provider autoround_version iters nsamples seqlen"""


def _gptq(settings: Settings) -> list[Layout]:
    if not any((settings.get("dynamic") or {}).values()):  # it only names layers to leave alone
        settings = settings | {"dynamic": None}
    formats = ("gptq", "gptq_v2")
    allowed = {"bits": (2, 3, 4, 8), "checkpoint_format": formats, "format": formats, "pack_dtype": ("int32",)}
    require_understood("GPTQ", {"bits": None} | settings, _GPTQ_NOTES, allowed)
    packing: Any = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    shuffled = bool(settings.get("desc_act") and not settings.get("static_groups"))
    return [Layout(packing, settings["bits"], _block(1, settings.get("group_size", -1)), shuffled)]


def _awq(settings: Settings) -> list[Layout]:
    harmless = _GPTQ_NOTES + " q_group_size do_fuse fuse_max_seq_len modules_to_fuse"
    allowed: Settings = dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm", "GEMM"))
    allowed |= {"bits": (4,), "w_bit": (4,), "zero_point": (True,), "pack_dtype": ("int32",)}
    require_understood("AWQ", settings, harmless, allowed)
    return [Layout("awq", 4, _block(1, settings.get("group_size") or settings.get("q_group_size", 128)))]


def _compressed_tensors(settings: Settings) -> list[Layout]:
    name, formats = "compressed-tensors", ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
    harmless = "quant_method version config_groups ignore kv_cache_scheme global_compression_ratio quantization_status"
    if (settings.get("sparsity_config") or {}).get("format") == "dense":  # its zeros are stored like any weight
        settings = settings | {"sparsity_config": None}
    require_understood(name, settings, harmless, {"format": (*formats, "mixed-precision", "dense")})
    layouts = []
    for group in (settings.get("config_groups") or {}).values():
        harmless = "targets weights input_activations output_activations"
        require_understood(name, group, harmless, {"format": (None, "dense", *formats)})
        if not (weights := group.get("weights")):
            continue
        packed = (group.get("format") or settings.get("format")) == "pack-quantized"
        harmless = "symmetric group_size block_structure actorder observer observer_kwargs zp_dtype"
        allowed: Settings = {
            "type": ("int",) if packed else ("int", "float"),
            "num_bits": (4, 8) if packed else (8,),
            "strategy": (None, "tensor", "channel", "group", "block"),
            "scale_dtype": (None, "torch.float32", "torch.float16", "torch.bfloat16"),
        }
        require_understood(name, weights, harmless, allowed)
        block = _block(*weights.get("block_structure") or (1, weights.get("group_size") or 0))
        shuffled, targets = weights.get("actorder") in (True, "group", "dynamic"), tuple(group["targets"])
        for target in targets:
            re.compile(target[3:] if target.startswith("re:") else "")
        layouts.append(Layout("compressed" if packed else "none", weights.get("num_bits", 8), block, shuffled, targets))
    return layouts or [Layout("none")]


def _block(rows: int, columns: int) -> tuple[int, int]:
    return max(int(rows), 0), max(int(columns), 0)


_READERS: dict[str, Callable[[Settings], list[Layout]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
}
