"""A model's files, in any format: a folder that describes it as transformers would, and its weights."""

import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from headrace_worker.engine.disk_cache import digest_of, disk_cached, file_digest
from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.loading.hub import Snapshot
from headrace_worker.engine.models.quantized.settings import Layout, layouts_of
from headrace_worker.engine.models.quantized.tensors import dequantized
from headrace_worker.engine.models.weights import Stored, Weight, WeightFiles, read_safetensors

DESCRIPTIONS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")  # all that is read but the weights
EXACT_TOKENIZER = "tokenizer_is_exact.txt"  # marks a tokenizer.json of ours, which must be taken as it is
QUANTIZERS_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint in safetensors files. Other formats are subclasses."""

    name: str
    folder: Path  # has config.json and the tokenizer
    weights: list[Path]
    revision: str  # the hub's commit, or a digest of a folder's weights and configuration
    snapshot: Snapshot | None = None  # where weights that are not here come from

    @property
    def converted(self) -> bool:
        """Whether its weights must come from `tensors`, since transformers cannot load them from `folder`."""
        # transformers would also apply an adapter that was left in the folder after a merge.
        return bool(self._layouts) or (self.folder / "adapter_config.json").is_file()

    @cached_property
    def quantization(self) -> Any:
        """Its `quantization_config`, or None."""
        return quantization_in(self.folder)

    def tensors(self) -> WeightFiles:
        """Return its tensors, whose names and sizes are known before the download. Raises LoadError for odd ones."""
        return self._tensors

    def parameters(self) -> Counter[int]:
        """Count the parameters by their `WeightFiles.bits`."""
        with naming(self.name):
            return self.tensors().parameters()

    def absent_bytes(self) -> int:
        """Return the size of the weights that have yet to be downloaded."""
        return sum(self.snapshot.size(file) for file in self.weights if self.snapshot and not file.is_file())

    @cached_property
    def _tensors(self) -> WeightFiles:
        return WeightFiles(self._read())

    def _read(self) -> Mapping[str, Weight]:
        arrays = arrays_in(self.weights, self.snapshot)
        return arrays if self.quantization and not self._layouts else dequantized(arrays, self._layouts)

    @cached_property
    def _layouts(self) -> list[Layout]:
        return layouts_of(self.quantization) if self.quantization else []


def quantization_in(folder: Path) -> Any:
    """Find a model's quantization settings: in config.json, or in the file that an older quantizer wrote."""
    config = read_json(folder / "config.json")
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    stated = next((it for part in parts for key in _QUANTIZATION_KEYS if (it := part.get(key))), None)
    if isinstance(stated, dict) and "quant_method" in stated:
        return stated
    for name, method in QUANTIZERS_FILES.items():
        if (folder / name).is_file():
            return {"quant_method": method} | read_json(folder / name)
    return stated


def arrays_in(files: Sequence[Path], snapshot: Snapshot | None) -> dict[str, Stored]:
    """List the arrays in safetensors files. The hub supplies the headers of those that are not here."""
    headers = (snapshot.header(it) if snapshot and not it.is_file() else read_safetensors(it) for it in files)
    return {name: array for header in headers for name, array in header.items()}


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise LoadError(f"{file} is damaged: {one_line(error)}") from error


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put a model's name on the errors of loading it."""
    try:
        yield
    except LoadError as error:
        raise LoadError(f"cannot load {name}: {error}") from error


def identity(files: Sequence[Path]) -> str:
    """Make a key that changes whenever one of these files is touched."""
    stats = [file.stat() for file in files]
    return digest_of([(stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats])


def content_revision(files: Sequence[Path], cache_dir: Path) -> str:
    """Digest the files, so that copies on different hosts agree. A file is read again only once it is touched."""
    return disk_cached(cache_dir / "revisions", identity(files), str, lambda: digest_of(list(map(file_digest, files))))


def described(cache_dir: Path, key: str, write: Callable[[Path], None]) -> Path:
    """Return a folder that `write` has filled with a model's description, now or for an earlier start."""
    try:
        (parent := cache_dir / "descriptions").mkdir(parents=True, exist_ok=True)
    except OSError:
        parent = Path(_scratch().name)
    if not (parent / key / "config.json").is_file():
        draft = Path(tempfile.mkdtemp(dir=(parent := parent if os.access(parent, os.W_OK) else Path(_scratch().name))))
        try:
            write(draft)
            draft.chmod(0o755)
            with suppress(OSError):  # another worker was first
                draft.rename(parent / key)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return (parent / key).absolute()


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Stands in for a cache that cannot be written, until the process ends."""
    return tempfile.TemporaryDirectory(prefix="headrace-")
