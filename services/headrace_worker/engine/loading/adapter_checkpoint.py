"""A LoRA adapter and its base as one checkpoint."""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
_TOKENIZER_CONFIG = "tokenizer_config.json"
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
            where = str(beside) if beside.exists() else stated
            # A copy on this machine has no revisions, whichever the adapter was trained on.
            base = locate_base(where, None if Path(where).expanduser().exists() else settings.get("revision"))
            if base.quantization and not base.converted:
                raise LoadError(f"its base {stated} is quantized in a way that nothing can be merged into")
        except LoadError as error:
            keys = "base_model_name_or_path" + " and revision" * bool(settings.get("revision"))
            raise LoadError(f"{error}; the base is {keys} in its {SETTINGS}") from error
        changes = lora.config_changes(arrays_in([file], snapshot))
    # Tuning may change the template or add tokens, so the adapter's tokenizer comes before the base's.
    own = _files(folder, _OWN)
    inherited = _files(base.folder, DESCRIPTIONS)
    if template := _stated_template(own):  # the base's template file would win over it
        inherited = {key: it for key, it in inherited.items() if not key.startswith("chat_template.")}
    template = template or _stated_template(inherited)
    files = {key: it for key, it in (inherited | own).items() if key != SETTINGS}

    def write(description: Path) -> None:
        for key, source in files.items():
            shutil.copyfile(source, description / key)
        if template:
            stated = read_json(files[_TOKENIZER_CONFIG]) | {"chat_template": template}
            (description / _TOKENIZER_CONFIG).write_text(json.dumps(stated))
        config = read_json(base.folder / "config.json") | changes
        if isinstance(config.get("text_config"), dict):
            config["text_config"] |= changes
        (description / "config.json").write_text(json.dumps(config))

    key = digest_of(sorted((key, file_digest(it)) for key, it in files.items()), changes, template)
    revision = ""
    if with_weights:
        revision = digest_of(base.revision, content_revision([folder / SETTINGS, file], cache_dir))
    return AdapterCheckpoint(name, described(cache_dir, key, write), [file], revision, snapshot, base=base)


def _stated_template(files: Mapping[str, Path]) -> Any:
    """The chat template in a tokenizer's configuration, or None. A tokenizer may have it in a file instead."""
    return read_json(files[_TOKENIZER_CONFIG]).get("chat_template") if _TOKENIZER_CONFIG in files else None


def _files(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    return {file.name: file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
