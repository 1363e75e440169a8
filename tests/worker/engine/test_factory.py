"""Finding a model, sizing its engine, and refusing with a line that says what to change."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import torch
from msgspec import to_builtins
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from headrace_worker.engine.backends.torch.device import precision
from headrace_worker.engine.interface import EngineConfig, LoadError
from headrace_worker.engine.loading import factory, host, model_info, sizing
from headrace_worker.engine.loading.host import free_memory, total_memory
from headrace_worker.engine.loading.inspection import parity_check
from headrace_worker.engine.loading.inspection.reading import inspect_model
from headrace_worker.engine.loading.locate import locate
from headrace_worker.engine.paged.runner import PAGE
from rig.tiny import EOS, VOCAB_SIZE, tiny_decoder, tiny_model, tiny_tokenizer

MB = 1 << 20


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def refusal(loaded, model, **settings) -> str:
    with pytest.raises(LoadError) as caught, loaded(model, **settings):
        pass
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


_START = """
import logging, pathlib, sys
from headrace_worker.engine.loading.factory import EngineConfig, load_engine
logging.basicConfig(level="INFO")
engine = load_engine(EngineConfig(sys.argv[1], device="cpu", threads=1, cache_dir=pathlib.Path(sys.argv[2])))
assert engine.card.fingerprint and not {"torch", "transformers"} & set(sys.modules)
"""


def test_the_kernels_never_import_torch_and_a_model_is_inspected_once(copy, cache_dir):
    edit(copy / "config.json", rms_norm_eps=1.25e-6)  # one that the cache has not seen
    for first in (True, False):
        child = subprocess.run([sys.executable, "-c", _START, copy, cache_dir], capture_output=True, text=True)
        assert child.returncode == 0, child.stderr
        assert ("checking" in child.stderr) == first


def test_a_models_own_code_is_not_run_unless_trusted(copy, cache_dir):
    edit(copy / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (copy / "own.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    with pytest.raises(LoadError, match=r"^cannot load .*; pass --trust-remote-code to run that$"):
        factory.load_engine(EngineConfig(str(copy), device="cpu", cache_dir=cache_dir))
    assert not (copy / "ran").exists()


def test_the_card_has_the_models_limits_and_every_end_token(loaded, copy):
    edit(copy / "generation_config.json", eos_token_id=[7, 9], temperature=0.6, top_k=20.0, top_p=7, min_p=None)
    with loaded(copy) as engine:
        card = engine.card
    assert (card.model, card.context, card.vocab_size, card.eos_tokens) == (str(copy), 512, VOCAB_SIZE, (7, 9, EOS))
    assert str(card.sampling_defaults) == "{'temperature': 0.6, 'top_k': 20}"


def test_an_old_processor_falls_back_though_a_newer_one_cached_its_model_info(loaded, llama, monkeypatch):
    with loaded(llama) as engine:
        assert engine.figures()["path"].startswith("CPU kernels")
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: "x86_64-unknown-linux-gnu")
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: {"sse2": True})
    with loaded(llama) as engine:
        assert engine.figures()["path"] == "portable"
    assert "AVX2" in refusal(loaded, llama, weights="8bit")


def test_kernels_that_disagree_are_passed_over(loaded, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    shape_of = parity_check.llama_shape
    monkeypatch.setattr(parity_check, "llama_shape", lambda config: replace(shape_of(config), rope_scale=1.05))
    with loaded(tiny_model(tmp_path, rms_norm_eps=1.5e-6)) as engine:
        assert engine.figures()["path"] == "portable"
    assert "logits differ" in caplog.text


def test_the_fingerprint_follows_weights_and_precision_but_not_threads(loaded, llama, tmp_path):
    def fingerprint(model, **settings):
        with loaded(model, **settings) as engine:
            return engine.card.fingerprint

    own = fingerprint(llama)
    assert fingerprint(llama, threads=2) == own
    narrower = (fingerprint(llama, weights=bits) for bits in ("8bit", "4bit"))
    assert len({"", own, *narrower, fingerprint(tiny_model(tmp_path, seed=1))}) == 5


def test_a_folders_revision_follows_its_weights(llama, copy, tmp_path):
    before = locate(str(copy), None, tmp_path).revision
    assert before == locate(str(llama), None, tmp_path).revision
    tiny_model(copy, seed=1)
    assert locate(str(copy), None, tmp_path).revision != before


def test_a_downloaded_model_needs_no_network(llama, hub_cache, tmp_path):
    commit, repository = "a" * 40, hub_cache / "models--maker--tiny"
    snapshot = shutil.copytree(llama, repository / "snapshots" / commit)
    write(repository, {"refs/main": commit})
    found = locate("maker/tiny", None, tmp_path)
    assert (found.revision, found.weights) == (commit, [snapshot / "model.safetensors"])


def test_sharded_weights_load_and_a_missing_shard_is_named(loaded, tmp_path):
    tiny_decoder().save_pretrained(tmp_path, max_shard_size="150KB")
    tiny_tokenizer().save_pretrained(tmp_path)
    with loaded(tmp_path) as engine:
        assert engine.card.fingerprint
    _, shard, *_ = sorted(tmp_path.glob("*.safetensors"))
    shard.unlink()
    assert shard.name in refusal(loaded, tmp_path)


@pytest.mark.parametrize("name", ["maker/mistyped", "./no/such/folder"])
def test_a_mistyped_model_is_refused(loaded, hub_cache, name):
    assert refusal(loaded, name).startswith(f"{name} is neither a folder nor")


def test_the_model_that_was_meant_is_suggested(loaded, llama, copy, hub_cache):
    (hub_cache / "models--maker--tiny-instruct").mkdir(parents=True)
    assert refusal(loaded, "maker/tiny-instrct").endswith("did you mean maker/tiny-instruct?")
    assert refusal(loaded, copy.with_name("cpoy")).endswith(f"did you mean {copy}?")
    assert "did you mean" not in refusal(loaded, "other/thing")
    assert refusal(loaded, llama, draft_model="other/thing").startswith("--draft-model: other/thing is neither")
    assert "is a file; give the folder" in refusal(loaded, copy / "model.safetensors")


@pytest.mark.parametrize(
    ("architecture", "settings", "path", "fallback_reason"),
    [
        ("llama", {}, "CPU kernels", ""),
        ("llama", {"weights": "8bit"}, "CPU kernels", ""),
        ("llama", {"engine": "windowed"}, "windowed", "--engine is windowed"),
        ("granite", {}, "portable", "granite is not of the Llama family"),
    ],
)
def test_a_forecast_is_what_the_worker_then_reports(
    loaded, cache_dir, tmp_path, monkeypatch, architecture, settings, path, fallback_reason
):
    model = tiny_model(tmp_path, architecture)
    monkeypatch.setattr(model_info, "inspect_in_child", inspect_model)
    config = EngineConfig(str(model), device="cpu", threads=1, kv_cache_mb=2, cache_dir=cache_dir, **settings)
    expected = sizing.forecast(config).setup
    with loaded(model, **settings) as engine:
        assert engine.figures()["setup"] == to_builtins(expected) | {"fingerprint": engine.card.fingerprint}
    assert expected.path.startswith(path) and expected.fallback_reason == fallback_reason
    held = {"CPU kernels": 34 / 32 if settings else 2}.get(path, 4)
    assert expected.weights == int(held * tiny_decoder(architecture).num_parameters())


@pytest.mark.parametrize(
    ("removed", "words"),
    [("config.json", "no config.json"), ("*.safetensors", "only safetensors"), ("tokenizer*", "tokenizer")],
)
def test_an_incomplete_folder_is_refused(loaded, copy, removed, words):
    for file in copy.glob(removed):
        file.unlink()
    assert words in refusal(loaded, copy)


@pytest.mark.parametrize("engine", ["paged", "windowed"])
def test_damaged_weights_are_refused(loaded, copy, engine):
    file = copy / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items() if name != "model.norm.weight"}
    save_file(weights, file)
    assert "norm.weight" in refusal(loaded, copy, engine=engine)
    file.write_bytes(file.read_bytes()[:-5000])
    assert str(copy) in refusal(loaded, copy, engine=engine)


@pytest.mark.parametrize("engine", ["auto", "windowed"])
@pytest.mark.parametrize(
    ("stated_in", "words"), [("config.json", "by novel"), ("hf_quant_config.json", "NVFP4"), (None, "down_proj")]
)
def test_weights_whose_scales_would_be_lost_are_refused(loaded, copy, engine, stated_in, words):
    tensors = {name: it.clone() for name, it in load_file(copy / "model.safetensors").items()}
    name = "model.layers.0.mlp.down_proj.weight"
    tensors |= {name: (tensors[name] * 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 64)}
    save_file(tensors, copy / "model.safetensors")
    if stated_in == "config.json":
        edit(copy / stated_in, quantization_config={"quant_method": "novel"})
    elif stated_in:
        (copy / stated_in).write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert words in refusal(loaded, copy, engine=engine)


def test_a_model_that_is_refused_costs_no_download_of_weights(loaded, copy, hub_cache, monkeypatch):
    edit(copy / "config.json", quantization_config={"quant_method": "novel"})
    (copy / "model.safetensors").unlink()
    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **how: asked.append(how) or str(copy))
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, file, **__: asked.append({"allow_patterns": [file]})
    )
    assert "by novel" in refusal(loaded, "someone/model")
    assert asked and not any("model.safetensors" in it["allow_patterns"] for it in asked)


def test_a_tokenizer_that_loses_spaces_is_refused(loaded, copy):
    edit(copy / "tokenizer.json", pre_tokenizer=None)
    assert "into 'itistheone'" in refusal(loaded, copy)


def test_a_forecast_for_a_folder_needs_nothing_imported_before(llama, cache_dir):
    program = """
import pathlib, sys
from headrace_worker.engine.interface import EngineConfig
from headrace_worker.engine.loading.sizing import forecast
print(forecast(EngineConfig(sys.argv[1], device="cpu", cache_dir=pathlib.Path(sys.argv[2]))).download)
"""
    child = subprocess.run([sys.executable, "-c", program, llama, cache_dir], capture_output=True, text=True)
    assert child.stdout == "0\n", child.stderr


def test_what_was_asked_for_by_name_and_cannot_run_is_refused(loaded, llama, tmp_path):
    bloom = tiny_model(tmp_path, "bloom")
    assert "the paged engine cannot run" in refusal(loaded, bloom, engine="paged")
    assert "bloom is not of the Llama family" in refusal(loaded, bloom, weights="8bit")
    assert "8-bit weights need" in refusal(loaded, llama, weights="8bit", engine="windowed")
    assert "4-bit weights need" in refusal(loaded, llama, weights="4bit", device="cuda")
    assert "there is no device cuda:99" in refusal(loaded, llama, device="cuda:99")
    assert "leave out --revision" in refusal(loaded, llama, revision="main")
    assert "leave out --draft-model" in refusal(loaded, llama, draft_model=str(llama), engine="windowed")
    assert "leave out --draft-model" in refusal(loaded, bloom, draft_model=str(llama))
    assert "cannot run the draft model" in refusal(loaded, llama, draft_model=str(bloom))


def test_a_draft_must_have_the_same_tokens(loaded, llama, copy):
    model = json.loads((copy / "tokenizer.json").read_text())["model"]
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]
    edit(copy / "tokenizer.json", model=model)
    assert "another tokenizer" in refusal(loaded, llama, draft_model=str(copy))


@pytest.mark.parametrize("engine", ["paged", "windowed"])
def test_max_model_len_shortens_the_context_and_cannot_lengthen_it(loaded, llama, engine):
    with loaded(llama, engine=engine, max_model_len=100) as shortened:
        assert shortened.card.context == 100
    assert "takes 512 tokens" in refusal(loaded, llama, engine=engine, max_model_len=513)


@pytest.mark.parametrize(
    ("capability", "model_type", "dtype"),
    [((7, 5), "llama", torch.float16), ((7, 5), "gemma3_text", torch.float32), ((8, 0), "glm4", torch.bfloat16)],
)
def test_models_that_overflow_float16_never_get_it(monkeypatch, capability, model_type, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert precision(torch.device("cuda"), model_type) == dtype


def test_the_context_is_no_longer_than_the_pool_which_a_draft_shares(loaded, tmp_path):
    model = tiny_model(tmp_path, max_position_embeddings=100_000)
    with loaded(model, kv_cache_mb=1) as engine:
        pages = MB // engine.core.runner.page_bytes
        assert engine.card.context == pages * PAGE
    with loaded(model, kv_cache_mb=1, draft_model=str(model)) as engine:
        assert engine.card.context == pages // 2 * PAGE


def test_the_default_pool_leaves_room_for_other_workers(loaded, llama, monkeypatch):
    monkeypatch.setattr(sizing, "usable_cores", lambda: 4)
    monkeypatch.setattr(factory, "free_memory", lambda: 16 * MB)
    with loaded(llama, kv_cache_mb=None, threads=1) as engine:
        assert engine.figures()["pages"] * engine.core.runner.page_bytes == pytest.approx(2 * MB, rel=0.05)
    monkeypatch.setattr(factory, "free_memory", lambda: 0)
    assert "free some memory" in refusal(loaded, llama, kv_cache_mb=None)


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_respect_affinity_and_the_quota(tmp_path, monkeypatch, group, files, expected):
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    write(tmp_path, {"proc/self/cgroup": group})
    write(tmp_path / "sys/fs/cgroup", files)
    assert host.usable_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {"memory.max": "max", "memory.current": "300"}, 5000),
        ("0::/", {"memory.max": "1000", "memory.current": "300", "memory.stat": "anon 200\ninactive_file 50"}, 750),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "400"}, 600),
    ],
)
def test_free_memory_respects_the_containers_limit(tmp_path, monkeypatch, group, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000, total=9000))
    write(tmp_path, {"proc/self/cgroup": group})
    write(tmp_path / "sys/fs/cgroup", files)
    assert free_memory(tmp_path) == expected
    assert total_memory(tmp_path) == (9000 if expected == 5000 else 1000)
