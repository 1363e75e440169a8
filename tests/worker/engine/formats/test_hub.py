"""Each format by its name on a hub: what is fetched, when, and that a restart needs no network."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from rig.formats import edit
from rig.gguf import run_llama_cpp
from rig.hub import Hub

# huggingface_hub reads its address when it is imported.
_LOCATE = """
import json, pathlib, sys
from headrace_worker.engine.interface import LoadError
from headrace_worker.engine.loading.locate import locate
try:
    found = locate(sys.argv[1], None, pathlib.Path(sys.argv[2]), with_weights=sys.argv[3] == "True")
    print(json.dumps({"absent": found.absent_bytes(), "bits": found.parameters(), "revision": found.revision}))
except LoadError as error:
    print(json.dumps(str(error)))
"""


@pytest.fixture
def hub(made, tmp_path):
    root = tmp_path / "hub/maker"
    (root / "tiny-GGUF/Q8_0").mkdir(parents=True)
    shutil.copy(made("GGUF Q4_K_M")[0], root / "tiny-GGUF")
    parts = root / "tiny-GGUF/Q8_0/tiny-Q8_0"
    run_llama_cpp("llama-gguf-split", "--split", "--split-max-tensors", 7, made("GGUF Q8_0")[0], parts)
    shutil.copytree(made("AWQ")[0], root / "tiny-AWQ")
    shutil.copytree(made("LoRA on AWQ")[0], root / "tuned")
    edit(root / "tuned/adapter_config.json", base_model_name_or_path="maker/tiny-AWQ")
    with Hub(root.parent) as server:
        yield server
        server.shutdown()


@pytest.fixture
def locate(hub, tmp_path):
    def run(name, with_weights=True, offline=False):
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": str(int(offline))}
        env |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", _LOCATE, name, tmp_path, str(with_weights)]
        child = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert not child.returncode, child.stderr
        return json.loads(child.stdout)

    return run


def weights_among(downloads):
    return sorted(name for name in downloads if name.endswith((".gguf", ".safetensors")))


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("maker/tiny-GGUF:q4_k_m", ["tiny-Q4_K_M.gguf"]),
        ("maker/tiny-GGUF:Q8_0", ["tiny-Q8_0-00001-of-00002.gguf", "tiny-Q8_0-00002-of-00002.gguf"]),
        ("maker/tiny-AWQ", ["model.safetensors"]),
        ("maker/tuned", ["adapter_model.safetensors", "model.safetensors"]),
    ],
)
def test_a_forecast_fetches_no_weights_a_start_only_its_own_and_a_restart_nothing(hub, locate, name, files):
    forecast = locate(name, with_weights=False)
    assert weights_among(hub.downloads) == []
    started = locate(name)
    assert weights_among(hub.downloads) == files
    assert forecast["absent"] == sum(next(hub.root.rglob(file)).stat().st_size for file in files)
    assert (started["absent"], started["bits"]) == (0, forecast["bits"])
    assert locate(name, offline=True) == started


def test_quantizations_are_told_apart_and_offered(locate):
    assert locate("maker/tiny-GGUF:Q4_K_M")["revision"] != locate("maker/tiny-GGUF:Q8_0")["revision"]
    assert locate("maker/tiny-GGUF:Q5_K_M").endswith("has no Q5_K_M; choose one of Q4_K_M, Q8_0")
    assert "add one of Q4_K_M, Q8_0" in locate("maker/tiny-GGUF")
    assert "leave out :Q8_0" in locate("maker/tiny-AWQ:Q8_0")
