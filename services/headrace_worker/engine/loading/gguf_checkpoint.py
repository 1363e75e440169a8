"""A GGUF file as a checkpoint: finds it and its other parts, and writes out the description in its header."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from headrace_worker.engine.disk_cache import digest_of, file_digest
from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.loading import hub
from headrace_worker.engine.loading.checkpoint import (
    EXACT_TOKENIZER,
    Checkpoint,
    content_revision,
    described,
    identity,
    naming,
    read_json,
)
from headrace_worker.engine.models.generation_config import GENERATION_CONFIG
from headrace_worker.engine.models.gguf import model
from headrace_worker.engine.models.gguf.header import Header, read_header
from headrace_worker.engine.models.gguf.tokenizer import GgufTokenizer
from headrace_worker.engine.models.weights import Weight

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_QUANT = re.compile(r"[-._]((?:UD-)?(?:[IT]?Q\d|B?F16|FP16|F32|MXFP4)\w*)$", re.IGNORECASE)


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    @property
    def converted(self) -> bool:
        return True

    def _read(self) -> Mapping[str, Weight]:
        return model.tensors_of(_header(self.weights, self.snapshot), read_json(self.folder / "config.json"))


def on_disk(name: str, file: Path, cache_dir: Path, with_weights: bool) -> Checkpoint:
    with file.open("rb") as stream:
        if stream.read(4) != b"GGUF" and file.suffix != ".gguf":
            raise LoadError(f"{name} is a file; give the folder that has a model's config.json, or a GGUF file")
    for part in (parts := _parts(file)):
        if not part.is_file():
            raise LoadError(f"{name} has {len(parts)} parts, and {part.name} is missing; put it beside the others")
    folder = _describe(name, parts, None, identity(parts), cache_dir)
    return GgufCheckpoint(name, folder, parts, content_revision(parts, cache_dir) if with_weights else "")


def on_hub(
    name: str, repository: str, quant: str, revision: str | None, cache_dir: Path, with_weights: bool
) -> Checkpoint:
    """Find a repository's file by its quantization, such as Q4_K_M, or by its whole name."""
    snapshot = hub.cached(repository, revision)
    found = _matching(quant, models_among(list(snapshot.folder.rglob("*.gguf"))), snapshot.folder)
    if len(found) != 1 or not all(part.is_file() for part in _parts(found[0])):
        snapshot = hub.fetch(repository, revision, ["config.json"])
        files = models_among(snapshot.files())
        if not (found := _matching(quant, files, snapshot.folder)):
            others = f"choose one of {quants_of(files)}" if files else f"it has no GGUF file, so leave out :{quant}"
            raise LoadError(f"{repository} has no {quant}; {others}")
        if len(found) > 1:
            names = ", ".join(str(file.relative_to(snapshot.folder)) for file in found)
            raise LoadError(f"{repository} has several files for {quant}; put one of {names} after the colon")
    parts = _parts(found[0])
    # One commit has many quantizations, which answer differently.
    own = digest_of(snapshot.commit, str(parts[0].relative_to(snapshot.folder)))
    folder = _describe(name, parts, snapshot, own, cache_dir)
    if with_weights:
        snapshot.download(parts)
    return GgufCheckpoint(name, folder, parts, own, snapshot)


def models_among(files: Sequence[Path]) -> list[Path]:
    """Pick the GGUF files that are a model or its first part. A projector is a vision tower, and no model."""
    ours = (file for file in files if file.suffix == ".gguf" and not re.search("mmproj|imatrix", file.name))
    return sorted({_parts(file)[0] for file in ours})


def quants_of(files: Sequence[Path]) -> str:
    return ", ".join(sorted({_quant(file) for file in files}))


def _quant(file: Path) -> str:
    found = _QUANT.search(_PART.sub("", file.name).removesuffix(".gguf"))
    return found[1] if found else file.name


def _matching(quant: str, files: Sequence[Path], folder: Path) -> list[Path]:
    wanted = quant.upper()
    exact = [it for it in files if wanted in (_quant(it).upper(), str(it.relative_to(folder)).upper())]
    return exact or [it for it in files if _quant(it).upper() == f"UD-{wanted}"]


def _parts(file: Path) -> list[Path]:
    count = int(found[2]) if (found := _PART.search(file.name)) else 0
    names = (_PART.sub(f"-{number + 1:05}-of-{count:05}", file.name) for number in range(count))
    return [file.with_name(name) for name in names] or [file]


def _open(file: Path, snapshot: hub.Snapshot | None) -> AbstractContextManager[IO[bytes]]:
    return snapshot.open(file) if snapshot and not file.is_file() else file.open("rb")


def _header(parts: Sequence[Path], snapshot: hub.Snapshot | None) -> Header:
    """Join the parts' headers. The first has the metadata."""
    headers = []
    for part in parts:
        with _open(part, snapshot) as stream:
            headers.append(read_header(stream, part))
    if (count := headers[0].metadata.get("split.count") or 1) != len(parts):
        raise LoadError(f"it is one of {count} parts; keep their names, which end like -00001-of-{count:05}.gguf")
    return Header(headers[0].metadata, {name: it for header in headers for name, it in header.tensors.items()})


def _describe(name: str, parts: Sequence[Path], snapshot: hub.Snapshot | None, key: str, cache_dir: Path) -> Path:
    def write(folder: Path) -> None:
        header, factors = _header(parts, snapshot), []
        if info := header.tensors.get(model.ROPE_FACTORS):
            if info.kind.name != "F32":
                raise LoadError(f"its tensor {model.ROPE_FACTORS} is {info.kind.name}, and must be F32")
            with _open(info.path, snapshot) as stream:
                stream.seek(info.start)
                factors = np.frombuffer(stream.read(info.row_bytes), "<f4").tolist()
        try:
            config, tokenizer = model.config_of(header, factors), GgufTokenizer(header.metadata)
            model.tensors_of(header, config)  # so that a tensor is refused before the download
            files = {
                "tokenizer.json": tokenizer.backend().to_str(),
                EXACT_TOKENIZER: "",
                "tokenizer_config.json": json.dumps(tokenizer.config()),
                GENERATION_CONFIG: json.dumps(tokenizer.generation_config()),
                "config.json": json.dumps(config | tokenizer.token_ids()),
            }
        except LoadError:
            raise
        except Exception as error:  # any value can have the wrong type, and tokenizers raises nothing narrower
            raise LoadError(f"its settings or its tokenizer are damaged: {one_line(error)}") from error
        for file, text in files.items():
            (folder / file).write_text(text, "utf-8")

    sources = sorted([Path(__file__), *Path(model.__file__).parent.glob("*.py")])
    with naming(name):
        return described(cache_dir, digest_of(key, list(map(file_digest, sources))), write)
