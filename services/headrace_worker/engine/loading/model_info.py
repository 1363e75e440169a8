"""What only transformers can say about a model. A child process works it out once, so the worker needs no torch."""

import logging
import platform
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace.messages import AudioConfig, VisionConfig, Vocabulary
from headrace_worker.engine.disk_cache import digest_of, disk_cached, file_digest
from headrace_worker.engine.interface import LoadError
from headrace_worker.engine.loading.checkpoint import DESCRIPTIONS, Checkpoint
from headrace_worker.engine.models.config import BertShape, LlamaShape, VisionShape

log = logging.getLogger(__name__)

ForwardPass = Literal["kernels", "portable"]  # our own from end to end, or transformers' modules

NO_TOWER = "its vision tower is not of the Idefics3 family"
NO_AUDIO_ENCODER = "its audio encoder runs only on the windowed engine"

_LIBRARIES = ("llvmlite", "tokenizers", "torch", "transformers")
_SOURCES = (  # under engine/: the code on which a cached answer depends
    *("loading/model_info.py", "loading/inspection/*.py", "models/config.py", "models/weights.py"),
    *("loading/checkpoint.py", "media/processor.py", "models/generation_config.py", "models/quantized/settings.py"),
    *("backends/parity.py", "backends/cpu/**/*.py", "backends/torch/*.py"),
)


class InspectionRequest(Struct, frozen=True, kw_only=True):
    folder: str
    passes: tuple[ForwardPass, ...]  # to try against plain transformers
    trust_remote_code: bool
    cache_dir: str
    pools: bool = False  # it is to embed or rerank

    def load(self, auto_class: Any) -> Any:
        """Load a part of the model with one of transformers' Auto classes."""
        return auto_class.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code, local_files_only=True)


class ModelInfo(Struct, frozen=True, kw_only=True):
    vocabulary: Vocabulary
    vocab_size: int
    eos_tokens: tuple[int, ...]
    sampling_defaults: dict[str, int | float] = {}
    context: int
    shape: LlamaShape | None  # for the Llama family
    unsupported_reasons: dict[ForwardPass, str]  # why a pass that was tried must not be used
    vision: VisionConfig | None = None
    tower: VisionShape | None = None  # where the paged engine can supply that vision
    vision_off_reason: str = ""  # why a vision model takes only text
    audio: AudioConfig | None = None
    audio_off_reason: str = ""  # why an audio model gets transcripts
    encoder: BertShape | None = None  # this and the rest are for a model that pools
    stated_limit: int = 0  # its tokenizer's
    takes_types: bool = False
    causal: bool = False


def model_info_of(
    checkpoint: Checkpoint,
    passes: tuple[ForwardPass, ...],
    *,
    trust_remote_code: bool,
    cache_dir: Path,
    pools: bool = False,
) -> ModelInfo:
    """Inspect a model and check these forward passes, or reuse the cached result if nothing has changed since."""
    request = InspectionRequest(
        folder=str(checkpoint.folder),
        passes=passes,
        trust_remote_code=trust_remote_code,
        cache_dir=str(cache_dir),
        pools=pools,
    )
    key = digest_of(
        _contents(checkpoint.folder, DESCRIPTIONS),
        _contents(Path(__file__).parents[1], _SOURCES),
        [version(library) for library in _LIBRARIES],
        platform.machine(),
        [name for name in ("PIL", "torchvision") if find_spec(name)],
        passes,
        trust_remote_code,
        pools,
    )

    def inspect_model() -> ModelInfo:
        log.info("checking %s against transformers; later starts skip this", checkpoint.name)
        try:
            return inspect_in_child(request)
        except LoadError as error:
            raise LoadError(f"cannot load {checkpoint.name}: {error}") from error

    return disk_cached(cache_dir / "info", key, ModelInfo, inspect_model)


def inspect_in_child(request: InspectionRequest) -> ModelInfo:
    command = [sys.executable, "-P", "-m", "headrace_worker.engine.loading.inspection"]
    child = subprocess.run(command, input=msgspec.json.encode(request), capture_output=True)
    if child.returncode:
        said = child.stderr.decode(errors="replace").strip().splitlines()
        if said and child.returncode > 0:
            raise LoadError(said[-1])
        raise LoadError(f"its check ended with status {child.returncode}")
    return msgspec.json.decode(child.stdout, type=ModelInfo)


def _contents(folder: Path, patterns: tuple[str, ...]) -> list[tuple[str, str]]:
    files = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return [(file.name, file_digest(file)) for file in files]
