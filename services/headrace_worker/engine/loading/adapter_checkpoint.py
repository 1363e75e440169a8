"""A LoRA adapter and its base as one checkpoint."""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from headrace_worker.engine.disk_cache import digest_of, file_digest
from headrace_worker.engine.interface import LoadError
from headrace_worker.engine.loading.checkpoint import (
    DESCRIPTIONS,
    Checkpoint,
    arrays_in,
    content_revision,
    described,
    naming,
    read_json,
)
from headrace_worker.engine.loading.hub import Snapshot
from headrace_worker.engine.models import lora
from headrace_worker.engine.models.weights import Weight

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_OWN = ("tokenizer*", "chat_template.*", "*_tokens*.json", "vocab.*", "merges.txt", "generation_config.json")


@dataclass(frozen=True, kw_only=True)
class AdapterCheckpoint(Checkpoint):
    base: Checkpoint

    @property
    def converted(self) -> bool:
        return True

    def absent_bytes(self) -> int:
        return super().absent_bytes() + self.base.absent_bytes()

    def _read(self) -> Mapping[str, Weight]:
        settings = read_json(self.weights[0].with_name(SETTINGS))
        return lora.merged(self.base.tensors().named, arrays_in(self.weights, self.snapshot), settings)


def with_its_base(
    name: str,
    folder: Path,
    snapshot: Snapshot | None,
    cache_dir: Path,
    with_weights: bool,
    locate_base: Callable[[str, str | None], Checkpoint],
) -> Checkpoint:
    file = folder / WEIGHTS
    with naming(name):
        lora.require_plain_lora(settings := read_json(folder / SETTINGS))
        if snapshot and with_weights:
            snapshot.download([file])
        if not file.is_file() and (with_weights or not snapshot):
            raise LoadError(f"it has no {WEIGHTS}; save it with safe_serialization=True")
        try:
            if not isinstance(stated := settings.get("base_model_name_or_path"), str) or not stated:
                raise LoadError("it names no base")
            beside = folder / stated  # a relative path may be from the adapter, or from where it was trained
            base = locate_base(str(beside) if beside.exists() else stated, settings.get("revision"))
            if base.quantization and not base.converted:
                raise LoadError(f"its base {stated} is quantized in a way that nothing can be merged into")
        except LoadError as error:
            raise LoadError(f"{error}; the base is base_model_name_or_path in its {SETTINGS}") from error
        changes = lora.config_changes(arrays_in([file], snapshot))
    # Tuning may change the template or add tokens, so the adapter's tokenizer comes before the base's.
    own = _files(folder, _OWN)
    inherited = _files(base.folder, DESCRIPTIONS)
    if "tokenizer_config.json" in own:
        inherited = {key: it for key, it in inherited.items() if not key.startswith("chat_template.")}
    files = {key: it for key, it in (inherited | own).items() if key != SETTINGS}

    def write(description: Path) -> None:
        for key, source in files.items():
            shutil.copyfile(source, description / key)
        config = read_json(base.folder / "config.json") | changes
        if isinstance(config.get("text_config"), dict):
            config["text_config"] |= changes
        (description / "config.json").write_text(json.dumps(config))

    key = digest_of(sorted((key, file_digest(it)) for key, it in files.items()), changes)
    revision = ""
    if with_weights:
        revision = digest_of(base.revision, content_revision([folder / SETTINGS, file], cache_dir))
    return AdapterCheckpoint(name, described(cache_dir, key, write), [file], revision, snapshot, base=base)


def _files(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    return {file.name: file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
