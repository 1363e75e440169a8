"""A setting or tensor that could change the answers is refused by name, by a forecast as by a worker."""

import json
import shutil

import pytest
import torch

from headrace_worker.engine.interface import EngineConfig, LoadError
from headrace_worker.engine.loading import model_info, sizing
from headrace_worker.engine.loading.inspection.reading import inspect_model
from headrace_worker.engine.loading.locate import locate
from rig.formats import edit, edit_tensors, gguf_source
from rig.gguf import write_gguf
from rig.tiny import tiny_model, tiny_tokenizer

LAYER = "model.layers.0.mlp.down_proj"
ADAPTED = f"base_model.model.{LAYER}"


@pytest.fixture
def copy_of(made, tmp_path):
    return lambda name: shutil.copytree(made(name)[0], tmp_path / "copy")


@pytest.fixture
def refusal(loaded, cache_dir, monkeypatch):
    def refuse(model):
        monkeypatch.setattr(model_info, "inspect_in_child", inspect_model)
        with pytest.raises(LoadError) as forecast:
            sizing.forecast(EngineConfig(str(model), device="cpu", cache_dir=cache_dir))
        with pytest.raises(LoadError) as start, loaded(model):
            pass
        assert str(start.value) == str(forecast.value) and str(start.value).count(f"cannot load {model}: ") == 1
        return str(start.value)

    return refuse


def _group(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("AWQ", {"version": "gemv"}, 'version = "gemv"'),
        ("AWQ", {"zero_point": False}, "zero_point = false"),
        ("AWQ", {"group_size": 64}, "scales is F16"),
        ("AWQ", {"group_size": "many"}, "settings are damaged"),
        ("GPTQ", {"checkpoint_format": "marlin"}, '"marlin"'),
        ("GPTQ", {"bits": 5}, "bits = 5"),
        ("GPTQ", {"rotation": "hadamard"}, "rotation"),
        ("GPTQ", {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic"),
        ("FP8 by block", {"weight_block_size": [128, 128]}, "weight_scale_inv"),
        ("FP8 by block", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ("FP8 by block", {"quant_method": "hqq"}, "by hqq, which cannot load here"),
        ("compressed W4A16", {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        ("compressed W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("compressed W4A16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("compressed W4A16", _group(strategy="tensor_group"), "tensor_group"),
    ],
)
def test_a_quantizers_setting(copy_of, refusal, name, changes, words):
    file = copy_of(name) / "config.json"
    edit(file, quantization_config=json.loads(file.read_text())["quantization_config"] | changes)
    assert words in refusal(file.parent)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("ModelOpt", {f"{LAYER}.weight_scale": None}, f"no tensor {LAYER}.weight_scale"),
        ("ModelOpt", {f"{LAYER}.weight_scale_2": torch.ones(1)}, "weight_scale_2"),
        ("ModelOpt", {f"{LAYER}.pre_quant_scale": torch.ones(128)}, "pre_quant_scale"),
        ("ModelOpt", {"model.layers.0.self_attn.sinks": torch.ones(2)}, "self_attn.sinks"),
        ("AWQ", {"model.layers.0.mlp.act.scales": torch.ones(128)}, "act.scales"),
        ("GPTQ", {f"{LAYER}.g_idx": torch.full((128,), 4, dtype=torch.int32)}, "g_idx"),
        ("compressed W4A16", {f"{LAYER}.weight_shape": torch.tensor([64, 120])}, "[64, 120]"),
        ("LoRA", {f"{ADAPTED}.lora_B.weight": None}, "lacks a lora_A and a lora_B"),
        ("LoRA", {f"{ADAPTED}.lora_B.weight": torch.ones(65, 4)}, "is [65, 128], and its base's is [64, 128]"),
        ("LoRA", {f"{ADAPTED}.lora_B.bias": torch.ones(64)}, "lora_B.bias"),
        ("LoRA", {f"{ADAPTED.replace('0', '7')}.lora_A.weight": torch.ones(4, 128)}, "layers.7"),
    ],
)
def test_a_tensor(copy_of, refusal, name, changes, words):
    folder = copy_of(name)
    edit_tensors(next(folder.glob("*.safetensors")), changes)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, '"IA3"'),
        ({"init_lora_weights": "pissa"}, '"pissa"'),
        ({"layer_replication": [[0, 1], [0, 1]]}, "layer_replication"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/no/such/base"}, "the base is base_model_name_or_path"),
        ({"base_model_name_or_path": "."}, "is an adapter too"),
    ],
)
def test_an_adapters_setting(copy_of, refusal, changes, words):
    edit((folder := copy_of("LoRA")) / "adapter_config.json", **changes)
    assert words in refusal(folder)


@pytest.mark.parametrize("key", ["general.sampling.temp", "tokenizer.ggml.eos_token_id"])
def test_a_gguf_setting_of_the_wrong_type(refusal, tmp_path, key):
    assert "damaged" in refusal(write_gguf(gguf_source(tmp_path / "source"), tmp_path / "a.gguf", {key: "x"}))


def test_an_adapters_revision_follows_its_settings_and_its_base(copy_of, tmp_path):
    def revision_with(**changes):
        edit(folder / "adapter_config.json", **changes)
        return locate(str(folder), None, tmp_path).revision

    folder, base = copy_of("LoRA"), tiny_model(tmp_path / "base")
    seen = [revision_with(base_model_name_or_path="../base", revision="main"), revision_with(lora_alpha=1)]
    tiny_model(base, seed=1)
    assert len({*seen, revision_with()}) == 3


def test_an_adapters_template_comes_before_its_bases(loaded, copy_of):
    tokenizer, folder = tiny_tokenizer(), copy_of("LoRA")
    tokenizer.chat_template = "Tuned: {{ messages[0].content }}"
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    with loaded(folder) as engine:
        assert engine.tokenizer.vocabulary.chat_template == tokenizer.chat_template


@pytest.mark.parametrize("name", ["LoRA", "LoRA on GGUF"])  # their bases have it in a file, and in the configuration
def test_an_adapters_tokenizer_with_no_template_gets_its_bases(loaded, copy_of, name):
    tokenizer, folder = tiny_tokenizer(), copy_of(name)
    template, tokenizer.chat_template = tokenizer.chat_template, None
    tokenizer.save_pretrained(folder)
    with loaded(folder) as engine:
        assert engine.tokenizer.vocabulary.chat_template == template
