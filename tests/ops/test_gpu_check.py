import subprocess
import sys
from pathlib import Path

import pytest

GPU_CHECK = Path(__file__).parents[2] / "ops/gpu_check.py"


@pytest.mark.usefixtures("needs_redis")
def test_it_runs_every_part_on_a_tiny_shape():
    pytest.importorskip("triton")
    run = subprocess.run([sys.executable, GPU_CHECK, "--shape", "tiny"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "| a JSON schema |" in run.stdout and "answers have the same text and logprobs" in run.stdout
    assert "\n0 numbers of the encoder's states differ" in run.stdout and "| Headrace's encoder |" in run.stdout
