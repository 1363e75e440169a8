"""Prometheus's own tool accepts the configuration, and the alerts fire when they should."""

import subprocess
from pathlib import Path

import pytest

from rig.stack import PATIENCE, needed

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "words",
    [
        ("check", "config", "--syntax-only", HERE.parents[1] / "ops" / "monitoring" / "prometheus.yml"),
        ("test", "rules", HERE / "alerts.test.yml"),
    ],
    ids=["configuration", "alerts"],
)
def test_promtool_passes(words):
    ran = subprocess.run([needed("promtool"), *words], capture_output=True, text=True, timeout=PATIENCE)
    assert ran.returncode == 0, ran.stdout + ran.stderr
