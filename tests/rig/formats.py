"""Tiny checkpoints in each format. A maker returns what to give as --model, and the model as another loader has it."""

import json
from functools import partial

import peft
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from rig.gguf import run_llama_cpp, write_gguf
from rig.tiny import VOCAB_SIZE, tiny_decoder, tiny_model

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
K_SIZES = SIZES | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
FP8 = torch.float8_e4m3fn


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(file, changes):
    """Add or replace tensors, and remove those that are given as None."""
    tensors = {name: it.clone() for name, it in load_file(file).items()} | changes
    save_file({name: it.contiguous() for name, it in tensors.items() if it is not None}, file)


def in_transformers(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).eval()


def gguf_source(folder, architecture="llama", **config):
    """A model whose rows are whole blocks of a K quant. A GGUF tokenizer must have a merge."""
    tiny_model(folder, architecture, **K_SIZES | {"vocab_size": VOCAB_SIZE + 1, "head_dim": 64} | config)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit(folder / "tokenizer.json", model=model | {"vocab": model["vocab"] | {"th": VOCAB_SIZE}, "merges": ["t h"]})
    return folder


def gguf_file(folder, kind, architecture="llama", facts=None, extra=None, **config):
    whole = write_gguf(gguf_source(folder / "source", architecture, **config), folder / "whole.gguf", facts, extra)
    run_llama_cpp("llama-quantize", whole, file := folder / f"tiny-{kind}.gguf", kind, 1)
    return file


def _gguf(folder, kind):
    file = gguf_file(folder, kind)
    return file, in_transformers(folder, gguf_file=file.name)


def _quantize(folder, settings, quantize, architecture="llama", **config):
    """Store each projection as `quantize` does, which also returns the weights that its arrays stand for."""
    file = tiny_model(folder, architecture, **SIZES | config) / "model.safetensors"
    changes, meant = {}, {}
    for name, weight in load_file(file).items():
        if name.endswith("_proj.weight"):
            arrays, meant[name] = quantize(weight.float())
            changes |= {name: None} | {name.removesuffix("weight") + part: it for part, it in arrays.items()}
    edit_tensors(file, meant)
    reference = in_transformers(folder)
    for parameter in reference.parameters():
        parameter.data = parameter.data.clone()  # off the file, which is about to change
    edit_tensors(file, changes)
    edit(folder / "config.json", quantization_config=settings)
    return folder, reference


def _blocks(weight, rows, columns):
    return weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).transpose(1, 2).flatten(2)


def fp8_blocks(folder, architecture="llama", **config):
    """As Qwen and DeepSeek publish it, and as transformers dequantizes it."""

    def quantize(weight):
        scales = _blocks(weight, 16, 32).abs().amax(2) / 448
        codes = (weight / scales.repeat_interleave(16, 0).repeat_interleave(32, 1)).to(FP8)
        return {"weight": codes, "weight_scale_inv": scales}, weight

    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
    _quantize(folder, settings, quantize, architecture, **config)
    return folder, in_transformers(folder, quantization_config=FineGrainedFP8Config(dequantize=True))


def _modelopt(folder, algorithm):
    def quantize(weight):
        scales = (weight.abs().max() if algorithm == "FP8" else weight.abs().amax(1)) / 448
        codes = (weight / scales.reshape(-1, 1)).to(FP8)
        arrays = {"weight": codes, "weight_scale": scales, "input_scale": torch.tensor(0.01)}
        return arrays, codes.float() * scales.reshape(-1, 1)

    made = _quantize(folder, None, quantize)
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )
    edit_tensors(folder / "model.safetensors", {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.1)})
    return made


def _compressed(folder, format, **weights):
    """Written and read by compressed-tensors itself."""
    arguments = QuantizationArgs(**weights)
    scheme, compressor = QuantizationScheme(targets=["Linear"], weights=arguments), _compressor(format)

    def quantize(weight):
        block = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, arguments.group_size)}
        blocks = _blocks(weight, *block.get(arguments.strategy, arguments.block_structure))
        scales, zeros = calculate_qparams(blocks.amin(2), blocks.amax(2), arguments)
        arrays = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
        return arrays, compressor.decompress(arrays, scheme)["weight"].float()

    settings = QuantizationConfig(config_groups={"group_0": scheme}, format=format, quantization_status="compressed")
    return _quantize(folder, settings.model_dump(mode="json") | {"ignore": ["lm_head"]}, quantize)


def _compressor(format):
    return BaseCompressor.get_value_from_registry(format)


def _on_a_grid(weight, bits, groups):
    """Round to codes, with a scale and a zero point for each row and each group of columns."""
    each = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([extreme(it, 1) for it in each], 1) for extreme in (torch.amin, torch.amax))
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    return (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1), scales, zeros


def _words(codes, bits):
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits)


def awq(folder):
    """Read by compressed-tensors' converter for AutoAWQ."""
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    converter = AutoAWQConverter.from_autoawq_config(settings)
    arguments = QuantizationArgs(num_bits=4, symmetric=False, group_size=32)

    def words(codes):
        return _words(codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)

    def quantize(weight):
        codes, scales, zeros = _on_a_grid(weight, 4, torch.arange(weight.shape[1]) // 32)
        arrays = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}
        converted = converter.process({f"a.{part}": it for part, it in (arrays | {"scales": scales.T.float()}).items()})
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        return arrays, _compressor("pack-quantized").decompress({k[2:]: v for k, v in converted.items()}, scheme)[
            "weight"
        ]

    return _quantize(folder, settings, quantize)


def gptq(folder, bits=4, group_size=32, desc_act=False, format="gptq"):
    def quantize(weight):
        size = weight.shape[1]
        order = torch.randperm(size, generator=torch.Generator().manual_seed(0)) if desc_act else torch.arange(size)
        groups = order // (size if group_size < 0 else group_size)
        codes, scales, zeros = _on_a_grid(weight, bits, groups)
        arrays = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - int(format == "gptq"), bits)}
        return arrays | {"scales": scales.T, "g_idx": groups.int()}, (codes - zeros[:, groups]) * scales[:, groups]

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": False}
    return _quantize(folder, settings | {"checkpoint_format": format, "damp_percent": 0.01}, quantize)


def lora(folder, base=None, architecture="llama", config=None, more_tokens=0, **options):
    """An adapter that PEFT saves and runs unmerged. `base` is a maker."""
    if base:
        (folder / "base").mkdir()
        path, model = base(folder / "base")
    else:
        path = tiny_model(folder / "base", architecture, **SIZES | (config or {}))
        model = tiny_decoder(architecture, **SIZES | (config or {}))
    torch.manual_seed(0)
    if more_tokens:
        model.resize_token_embeddings(VOCAB_SIZE + more_tokens, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    tuned = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    for parameter in tuned.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05 * parameter.requires_grad
    tuned.save_pretrained(folder / "adapter", save_embedding_layers=bool(more_tokens))
    edit(folder / "adapter/adapter_config.json", base_model_name_or_path=str(path))
    return folder / "adapter", tuned


_fp8 = partial(_compressed, format="float-quantized", type="float")
_packed = partial(_compressed, format="pack-quantized")
_TIED = {"tie_word_embeddings": True}
FORMATS = {
    **{f"GGUF {kind}": partial(_gguf, kind=kind) for kind in ("BF16", "Q8_0", "Q4_0", "Q4_K_M")},
    "FP8 by block": fp8_blocks,
    "ModelOpt": partial(_modelopt, algorithm="FP8"),
    "ModelOpt by channel": partial(_modelopt, algorithm="FP8_PER_CHANNEL_PER_TOKEN"),
    "compressed FP8 by tensor": partial(_fp8, strategy="tensor"),
    "compressed FP8 by channel": partial(_fp8, strategy="channel"),
    "compressed FP8 by block": partial(_fp8, strategy="block", block_structure=[32, 16]),
    "compressed INT8": partial(_compressed, format="int-quantized", strategy="channel", symmetric=False),
    "compressed W4A16": partial(_packed, num_bits=4, group_size=32),
    "compressed W4A16 with zeros": partial(_packed, num_bits=4, group_size=64, symmetric=False),
    "compressed W8A16": partial(_packed, num_bits=8, strategy="channel"),
    "AWQ": awq,
    "GPTQ": gptq,
    "GPTQ shuffled": partial(gptq, desc_act=True),
    "GPTQ v2 in 8 bits": partial(gptq, bits=8, group_size=-1, format="gptq_v2"),
    "GPTQ in 3 bits": partial(gptq, bits=3),
    "GPTQ in 2 bits": partial(gptq, bits=2),
    "LoRA": lora,
    "LoRA with patterns": partial(lora, use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"up_proj": 3}),
    "LoRA with biases": partial(lora, architecture="qwen2", bias="all"),
    "DoRA": partial(lora, use_dora=True),
    "LoRA on a tied embedding": partial(lora, config=_TIED, target_modules=["embed_tokens", "v_proj"]),
    "LoRA with its own head": partial(lora, config=_TIED, modules_to_save=["lm_head"]),
    "LoRA kept tied": partial(lora, config=_TIED, modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "LoRA tied by factors": partial(lora, config=_TIED, target_modules=["embed_tokens"], ensure_weight_tying=True),
    "LoRA with new tokens": partial(lora, config=_TIED, more_tokens=5),
    "LoRA on AWQ": partial(lora, base=awq),
    "LoRA on GGUF": partial(lora, base=partial(_gguf, kind="Q4_K_M")),
}
ONE_OF_EACH = ("GGUF Q4_K_M", "FP8 by block", "AWQ", "GPTQ", "LoRA")
