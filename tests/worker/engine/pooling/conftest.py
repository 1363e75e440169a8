import pytest

from headrace_worker.engine.interface import EngineConfig
from headrace_worker.engine.loading import model_info
from headrace_worker.engine.loading.inspection.reading import inspect_model
from headrace_worker.engine.pooling.load import load_pooler
from headrace_worker.engine.pooling.plan import pooling_kind
from rig.gpu import skip_checks, use_cuda_path


@pytest.fixture
def pooler(cache_dir, monkeypatch):
    """Loads a model as the kind that it is, unless another is given. It is inspected in this process."""
    monkeypatch.setattr(model_info, "inspect_in_child", inspect_model)
    engines = []

    def load(model, kind=None, **settings):
        config = EngineConfig(str(model), **{"device": "cpu", "threads": 1, "cache_dir": cache_dir} | settings)
        if config.device == "cuda":
            use_cuda_path(monkeypatch)
            skip_checks(monkeypatch)
        engines.append(load_pooler(config, kind or pooling_kind(config)))
        return engines[-1]

    yield load
    for engine in engines:
        engine.close()
