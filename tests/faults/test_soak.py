"""A short run of the soak. Its model is tiny, since test_same_bytes.py takes the real one through kills."""

import sys
from pathlib import Path

import pytest

from rig.stack import LOADING_PATIENCE, Stack

SOAK = Path(__file__).parents[2] / "ops" / "benchmarks" / "soak.py"


@pytest.mark.usefixtures("needs_redis")
def test_a_short_soak(stack: Stack) -> None:
    soak = stack.run("soak", [sys.executable, str(SOAK), "--model", "tiny", "--requests", "24", "--faults", "5"])
    assert soak.wait(LOADING_PATIENCE) == 0
    assert '"faults": 5' in soak.output
