"""Workers find their GPUs by locking files, so the real thing needs processes and no GPU."""

import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from headrace.settings.common import ServeSettings
from headrace.settings.worker import WorkerSettings
from headrace_cli.serve.workers import with_a_worker_per_gpu
from headrace_worker.engine.backends.torch.device import open_device
from headrace_worker.engine.interface import LoadError
from headrace_worker.engine.loading import host
from headrace_worker.engine.loading.gpus import claim_gpu

_WORKER = """
import pathlib, sys
from headrace_worker.engine.loading.gpus import least_used
print(least_used({"cuda:0": "a", "cuda:1": "b", "cuda:2": "c"}, pathlib.Path(sys.argv[1])), flush=True)
sys.stdin.read()
"""


def test_workers_that_start_together_spread_evenly_and_a_killed_one_frees_its_gpu(tmp_path):
    with ExitStack() as running:

        def start(count):
            command, pipes = [sys.executable, "-c", _WORKER, tmp_path], dict.fromkeys(("stdin", "stdout"), -1)
            workers = [running.enter_context(subprocess.Popen(command, text=True, **pipes)) for _ in range(count)]
            return {worker: worker.stdout.readline().strip() for worker in workers}

        first = start(3)
        assert sorted(first.values()) == sorted(start(3).values()) == ["cuda:0", "cuda:1", "cuda:2"]
        (killed,) = (worker for worker, gpu in first.items() if gpu == "cuda:1")
        killed.kill()
        killed.wait()
        assert list(start(1).values()) == ["cuda:1"]


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=f"GPU-{index}"))
    monkeypatch.setattr(host, "_accelerators", lambda: (2, False))


@pytest.mark.usefixtures("two_gpus")
def test_a_named_gpu_is_kept_and_others_avoid_it(tmp_path):
    asked = ["cuda:0", "cuda", "cuda:1", "cuda", "cuda:7"]
    assert [claim_gpu(it, tmp_path) for it in asked] == ["cuda:0", "cuda:1", "cuda:1", "cuda:0", "cuda:7"]


@pytest.mark.usefixtures("two_gpus")
def test_a_cache_folder_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (file := tmp_path / "file").touch()
    assert claim_gpu("cuda", file) == "cuda" and "--device cuda:N" in caplog.text


@pytest.mark.usefixtures("two_gpus")
def test_a_driver_that_is_too_old_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # while the driver still counts its GPUs
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(LoadError, match=r"sees 0 .* for CUDA 13\.0.* 580"):
        open_device(claim_gpu("cuda", tmp_path), 1)


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize(
    ("serve", "worker", "expected"),
    [
        ({}, {}, (2, 2)),
        ({}, {"device": "cuda"}, (2, 2)),
        ({"workers": 1}, {}, (1, 1)),
        ({"workers": "1:4"}, {}, (1, 4)),
        ({}, {"device": "cuda:1"}, (1, 1)),
        ({}, {"device": "cpu"}, (1, 1)),
        ({}, {"weights": "8bit"}, (1, 1)),
        ({}, {"engine": "remote", "upstream_url": "http://localhost/v1"}, (1, 1)),
    ],
)
def test_serve_starts_a_worker_for_each_gpu_unless_told_otherwise(serve, worker, expected):
    assert with_a_worker_per_gpu(ServeSettings(**serve), WorkerSettings(**worker)).worker_range == expected
