"""Finds the model that a name stands for, in whichever format: on disk, in the Hugging Face cache or on the hub."""

import re
from functools import partial
from pathlib import Path

from headrace_worker.engine.interface import LoadError
from headrace_worker.engine.loading import adapter_checkpoint as adapter
from headrace_worker.engine.loading import hub
from headrace_worker.engine.loading.checkpoint import (
    DESCRIPTIONS,
    QUANTIZERS_FILES,
    Checkpoint,
    content_revision,
    read_json,
)

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_QUANT = re.compile(r"([\w.-]+/[\w.-]+):([\w./-]+)")


def locate(name: str, revision: str | None, cache_dir: Path, *, with_weights: bool = True) -> Checkpoint:
    """Find or download a model. `with_weights=False` leaves its weights alone, and a local model's revision empty."""
    return _locate(name, revision, cache_dir, with_weights)


def _locate(name: str, revision: str | None, cache_dir: Path, with_weights: bool, as_base: bool = False) -> Checkpoint:
    path = Path(name).expanduser()
    try:
        if path.exists() and revision:
            raise LoadError(f"{name} is on this machine, and has no revision {revision!r}; leave out --revision")
        if path.is_dir():
            return _in_folder(name, path.absolute(), None, cache_dir, with_weights, as_base)
        if path.is_file() or (quant := _QUANT.fullmatch(name)):
            from headrace_worker.engine.loading import gguf_checkpoint  # other models are spared its imports

            if path.is_file():
                return gguf_checkpoint.on_disk(name, path.absolute(), cache_dir, with_weights)
            assert quant
            return gguf_checkpoint.on_hub(name, quant[1], quant[2], revision, cache_dir, with_weights)
        if path.suffix == ".gguf":
            raise LoadError(f"there is no file {name}; check the path, or give a name such as maker/model-GGUF:Q4_K_M")
        snapshot = hub.cached(name, revision)
        if not _is_complete(snapshot.folder):
            snapshot = hub.fetch(name, revision, DESCRIPTIONS)
        return _in_folder(name, snapshot.folder, snapshot, cache_dir, with_weights, as_base)
    except OSError as error:
        raise LoadError(f"cannot read {error.filename or name}: {error.strerror}") from error


def _in_folder(
    name: str, folder: Path, snapshot: hub.Snapshot | None, cache_dir: Path, with_weights: bool, as_base: bool
) -> Checkpoint:
    if _is_adapter(folder, snapshot):
        if as_base:
            raise LoadError(f"its base {name} is an adapter too")
        locate_base = partial(_locate, cache_dir=cache_dir, with_weights=with_weights, as_base=True)
        return adapter.with_its_base(name, folder, snapshot, cache_dir, with_weights, locate_base)
    if not (folder / "config.json").is_file():
        _suggest_gguf(name, folder, snapshot)
        raise LoadError(f"{name} has no config.json, so it is not a model in the transformers format")
    weights = _weights(folder)
    if snapshot and with_weights:
        snapshot.download(weights)  # last, so that having them means having everything
    for file in weights if with_weights or not snapshot else ():
        if not file.is_file():
            _suggest_gguf(name, folder, snapshot)
            raise LoadError(f"{name} has no {file.name}; only safetensors and GGUF weights are read")
    revision = snapshot.commit if snapshot else ""
    if with_weights and not snapshot:
        settings = [file for name in ("config.json", *QUANTIZERS_FILES) if (file := folder / name).is_file()]
        revision = content_revision([*settings, *weights], cache_dir)
    return Checkpoint(name, folder, weights, revision, snapshot)


def _weights(folder: Path) -> list[Path]:
    if (folder / _SINGLE).is_file() or not (folder / _INDEX).is_file():
        return [folder / _SINGLE]
    if not isinstance(shards := read_json(folder / _INDEX).get("weight_map"), dict):
        raise LoadError(f"{folder / _INDEX} is damaged: it has no weight_map")
    return [folder / name for name in sorted(set(shards.values()))]


def _is_adapter(folder: Path, snapshot: hub.Snapshot | None) -> bool:
    """Whether a folder is only an adapter. A merged model's may still hold one, so whole weights come first."""
    if not (folder / adapter.SETTINGS).is_file() or (folder / _SINGLE).is_file() or (folder / _INDEX).is_file():
        return False
    return not snapshot or (folder / adapter.WEIGHTS).is_file() or folder / _SINGLE not in snapshot.files()


def _is_complete(folder: Path) -> bool:
    if (folder / adapter.SETTINGS).is_file() and (folder / adapter.WEIGHTS).is_file():
        return True
    return all(file.is_file() for file in (folder / "config.json", *_weights(folder))) and any(
        folder.glob("tokenizer*")
    )


def _suggest_gguf(name: str, folder: Path, snapshot: hub.Snapshot | None) -> None:
    """Raise LoadError if there are GGUF files to choose from."""
    from headrace_worker.engine.loading.gguf_checkpoint import models_among, quants_of

    if files := models_among(snapshot.files() if snapshot else list(folder.iterdir())):
        choice = f"add one of {quants_of(files)} as in {name}:QUANT" if snapshot else f"give one, such as {files[0]}"
        raise LoadError(f"{name} has GGUF files; {choice}")
