"""Writes a checkpoint in llama.cpp's format, so that the tests download no second copy of it."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from headrace_worker.engine.models.weights import read_safetensors, widened
from rig.stack import needed


def llama_cpp(program: str) -> Path:
    """One of llama.cpp's programs, which lie beside $LLAMA_SERVER or else beside llama-server on PATH."""
    return Path(os.environ.get("LLAMA_SERVER") or needed("llama-server")).with_name(program)


def run_llama_cpp(program: str, *arguments: Any) -> str:
    done = subprocess.run([llama_cpp(program), *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stderr[-2000:]
    return done.stdout


def write_gguf(folder: Path, path: Path, facts: dict | None = None, extra: dict | None = None) -> Path:
    """Write it in float16. `facts` and `extra` add to its metadata and its tensors."""
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, config["model_type"])
    for name, value in (_facts(folder, config) | (facts or {})).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(name, value, kind)
    for name, tensor in (_tensors(folder, config) | (extra or {})).items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _head(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _facts(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens, own, template = sorted(vocabulary, key=vocabulary.get), config["model_type"], folder / "chat_template.jinja"
    stated = json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template")
    return {
        f"{own}.block_count": config["num_hidden_layers"],
        f"{own}.context_length": config["max_position_embeddings"],
        f"{own}.embedding_length": config["hidden_size"],
        f"{own}.feed_forward_length": config["intermediate_size"],
        f"{own}.attention.head_count": config["num_attention_heads"],
        f"{own}.attention.head_count_kv": config["num_key_value_heads"],
        f"{own}.attention.key_length": _head(config),
        f"{own}.attention.value_length": _head(config),
        f"{own}.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        f"{own}.rope.freq_base": float(config.get("rope_parameters", config)["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in special else 1 for token in tokens],
        "tokenizer.ggml.merges": [it if isinstance(it, str) else " ".join(it) for it in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": stated or template.read_text(),
    }


def _tensors(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config["model_type"].upper()], config["num_hidden_layers"])
    tensors = {}
    for name, stored in read_safetensors(folder / "model.safetensors").items():
        tensor = widened(stored.read())  # from bfloat16, on which llama.cpp is slow
        tensor = tensor.astype(np.float16) if tensor.ndim == 2 else tensor
        if config["model_type"] == "llama" and ("q_proj" in name or "k_proj" in name):
            # llama.cpp rotates neighbours, where transformers rotates halves.
            tensor = tensor.reshape(-1, 2, _head(config) // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
        tensors[names.get_name(name, (".weight", ".bias"))] = tensor
    return tensors
