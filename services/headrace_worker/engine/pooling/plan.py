"""Works out how an embedding or reranking model would run. It needs the model's description, not its weights."""

from pathlib import Path
from typing import NamedTuple

from headrace.messages import ModelKind
from headrace_worker.engine.disk_cache import default_cache_dir
from headrace_worker.engine.interface import QUANTIZED, EngineConfig, LoadError
from headrace_worker.engine.loading.checkpoint import Checkpoint, naming, read_json
from headrace_worker.engine.loading.host import detect_device, usable_cores
from headrace_worker.engine.loading.locate import locate
from headrace_worker.engine.loading.model_info import ModelInfo, model_info_of
from headrace_worker.engine.pooling.modules import Modules, home_of_modules

_ENCODERS = ("ForMaskedLM", "BertModel", "RobertaModel", "CamembertModel")  # how their classes' names end
_CLASSIFIER = "ForSequenceClassification"


class Plan(NamedTuple):
    checkpoint: Checkpoint
    info: ModelInfo
    modules: Modules
    modes: tuple[str, ...]  # of pooling
    context: int
    device: str
    threads: int
    weights: str  # the setting
    cache_dir: Path

    @property
    def fallback_reason(self) -> str:
        """Why our own kernels cannot run the model, or nothing if they should."""
        on_mps = "they need a CPU or CUDA" if self.device == "mps" else ""
        return self.info.unsupported_reasons.get("kernels", on_mps)


def pooling_kind(config: EngineConfig) -> ModelKind | None:
    """Tell from its description whether `config.model` embeds or reranks. None if it does neither."""
    checkpoint = locate(config.model, config.revision, _cache_dir(config), with_weights=False)
    if (architecture := _architecture(checkpoint)).endswith(_CLASSIFIER):
        return "rerank"
    has_modules = (home_of_modules(checkpoint).folder / "modules.json").is_file()
    return "embedding" if has_modules or architecture.endswith(_ENCODERS) else None


def plan_pooler(config: EngineConfig, kind: str) -> Plan:
    """Decide how to run an embedding or reranking model. Raises LoadError if it cannot run as this kind."""
    cache_dir, scores = _cache_dir(config), kind == "rerank"
    checkpoint = locate(config.model, config.revision, cache_dir, with_weights=False)
    with naming(config.model):
        _require_kind(checkpoint, scores)
        modules = Modules(checkpoint)
    info = model_info_of(checkpoint, (), trust_remote_code=config.trust_remote_code, cache_dir=cache_dir, pools=True)
    context = min(modules.longest or info.stated_limit or info.context, info.context)
    context = min(context, config.max_model_len or context)
    modes = modules.modes or (("lasttoken",) if info.causal else ("cls",) if scores else ("mean",))
    if (device := config.device) == "auto":
        device = "cpu" if config.weights in QUANTIZED else detect_device()
    threads = config.threads or usable_cores()
    return Plan(checkpoint, info, modules, modes, context, device, threads, config.weights, cache_dir)


def _cache_dir(config: EngineConfig) -> Path:
    return (config.cache_dir or default_cache_dir()).expanduser()


def _architecture(checkpoint: Checkpoint) -> str:
    return str((read_json(checkpoint.folder / "config.json").get("architectures") or ["model of no stated class"])[0])


def _require_kind(checkpoint: Checkpoint, scores: bool) -> None:
    architecture = _architecture(checkpoint)
    if scores and not architecture.endswith(_CLASSIFIER):
        raise LoadError(f"it is a {architecture}, and a reranker must be a cross-encoder (a class {_CLASSIFIER})")
    if not scores and architecture.endswith(_CLASSIFIER):
        raise LoadError(f"it is a {architecture}, which scores pairs and makes no vectors; give it as --rerank-model")
    config = read_json(checkpoint.folder / "config.json")
    if scores and (labels := len(config.get("id2label") or ()) or config.get("num_labels", 2)) != 1:
        raise LoadError(f"it is a classifier with {labels} labels, and a reranker has one score")
