from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from headrace_worker.engine.interface import Engine, EngineConfig
from headrace_worker.engine.loading import factory, model_info
from headrace_worker.engine.loading.inspection.reading import inspect_model
from headrace_worker.engine.paged.core import PagedCore
from headrace_worker.main import load_engine
from rig.ahead import RunningAhead
from rig.gpu import use_cuda_path


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def loaded(cache_dir: Path) -> Callable:
    """`with loaded(model, **settings) as engine`. The model is inspected in this process, which saves seconds.

    With `ahead`, its runner keeps a step in flight, as on a device. `device="cuda"` works without a GPU too.
    """

    @contextmanager
    def load(model: Path | str, ahead: bool = False, **settings: object) -> Iterator[Engine]:
        settings = {"device": "cpu", "threads": 1, "kv_cache_mb": 2, "cache_dir": cache_dir} | settings
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model_info, "inspect_in_child", inspect_model)
            if ahead:
                patch.setattr(factory, "PagedCore", lambda runner, *rest: PagedCore(RunningAhead(runner), *rest))
            if settings["device"] == "cuda":
                use_cuda_path(patch)
            engine = load_engine(EngineConfig(str(model), **settings))
        try:
            yield engine
        finally:
            engine.close()

    return load
