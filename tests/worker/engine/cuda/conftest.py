"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter, which checks logic and not bits."""

from importlib.util import find_spec

import pytest

from rig.gpu import use_cuda_path

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]  # Triton is published only for Linux


@pytest.fixture(autouse=True)
def _cuda_path(monkeypatch):
    use_cuda_path(monkeypatch)
