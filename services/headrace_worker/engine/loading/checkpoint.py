"""Finds a model's files: in a folder, in the Hugging Face cache or on the hub."""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from headrace_worker.engine.disk_cache import digest_of, disk_cached, file_digest
from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.models.weights import WeightFiles

log = logging.getLogger(__name__)

DESCRIPTIONS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")  # all that is read but the weights
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_LONGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    weights: list[Path]
    revision: str  # the hub's commit, or a digest of a folder's weights and configuration

    def tensors(self) -> WeightFiles:
        return WeightFiles(self.weights)

    def parameters(self) -> Counter[int]:
        """Count the parameters by their `WeightFiles.bits`. The hub supplies the headers of files that are not here."""
        count = 0
        for file in self.weights:
            if file.is_file():
                count += _parameters_in(file)
            else:
                with _asking_the_hub(self.name, self.revision):
                    header = huggingface_hub.parse_safetensors_file_metadata(
                        self.name, file.name, revision=self.revision
                    )
                count += sum(header.parameter_count.values())
        return Counter({16: count})

    def absent_bytes(self) -> int:
        """Return the size of the weights that have yet to be downloaded."""
        with _asking_the_hub(self.name, self.revision):
            absent = (file.name for file in self.weights if not file.is_file())
            urls = (huggingface_hub.hf_hub_url(self.name, name, revision=self.revision) for name in absent)
            return sum(huggingface_hub.get_hf_file_metadata(url).size or 0 for url in urls)


def locate(name: str, revision: str | None, cache_dir: Path, *, with_weights: bool = True) -> Checkpoint:
    """Find or download a model. `with_weights=False` leaves its weights alone, and a folder's revision empty."""
    folder = Path(name).expanduser()
    try:
        local = folder.is_dir()
        if not local and folder.is_file():
            raise LoadError(f"{name} is a file; give the folder that has a model's config.json and safetensors weights")
        if not local:
            folder = _cached(name, revision) or _download(name, revision, with_weights)
        elif revision:
            raise LoadError(f"{name} is a folder, which has no revision {revision!r}; leave out --revision")
        if not (folder / "config.json").is_file():
            raise LoadError(f"{name} has no config.json, so it is not a model in the transformers format")
        weights = _weights(folder)
        for file in weights if local or with_weights else ():
            if not file.is_file():
                raise LoadError(f"{name} has no {file.name}; only safetensors weights are read")
        if not local:
            revision = folder.name
        elif with_weights:
            revision = _content_revision([folder / "config.json", *weights], cache_dir)
    except OSError as error:
        raise LoadError(f"cannot read {error.filename or name}: {error.strerror}") from error
    return Checkpoint(name, folder.absolute(), weights, revision or "")


def _parameters_in(file: Path) -> int:
    try:
        with file.open("rb") as stream:
            header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), _LONGEST_HEADER)))
        return sum(math.prod(tensor["shape"]) for name, tensor in header.items() if name != "__metadata__")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"{file} is damaged: {one_line(error)}") from error


def _weights(folder: Path) -> list[Path]:
    if (folder / _SINGLE).is_file() or not (folder / _INDEX).is_file():
        return [folder / _SINGLE]
    try:
        shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(shards))]
    except (ValueError, KeyError) as error:
        raise LoadError(f"{folder / _INDEX} is damaged: {one_line(error)}") from error


def _cached(name: str, revision: str | None) -> Path | None:
    """Find a complete copy in the hub's cache, so that a restart needs no network and keeps its weights."""
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except errors.HFValidationError as error:
        raise LoadError(f"{name} is neither a folder nor a Hugging Face model name; check it{_near(name)}") from error
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if all(file.is_file() for file in _weights(folder)) and any(folder.glob("tokenizer*")) else None


def _download(name: str, revision: str | None, with_weights: bool) -> Path:
    with _asking_the_hub(name, revision):
        # The weights come last, so that having them means having everything.
        folder = Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=list(DESCRIPTIONS), ignore_patterns="*/*"
            )
        )
        if with_weights:
            log.info("downloading %s", name)
            weights = [file.name for file in _weights(folder)]
            huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=weights)
    return folder


@contextmanager
def _asking_the_hub(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise LoadError(f"{name} is gated; accept its terms on Hugging Face and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise LoadError(f"{name} has no revision {revision!r}; check --revision") from error
    except errors.RepositoryNotFoundError as error:
        raise LoadError(
            f"{name} is neither a folder nor a model on Hugging Face; check the name, or set HF_TOKEN if it is private"
            + _near(name)
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise LoadError(
            f"{name} is neither a folder nor a downloaded model, and Hugging Face did not supply it; "
            f"check the name{', --revision' if revision else ''} and the network{_near(name)}"
        ) from error
    except errors.EntryNotFoundError as error:
        raise LoadError(f"{name} lacks safetensors weights, and no others are read") from error
    except Exception as error:
        raise LoadError(f"cannot download {name}: {one_line(error)}") from error


def _near(name: str) -> str:
    """Suggest a similar name, among the downloaded models and the folders beside the one that was asked for."""
    known: list[str] = []
    with suppress(OSError):
        for folder in Path(constants.HF_HUB_CACHE).glob("models--*"):
            known.append(folder.name.removeprefix("models--").replace("--", "/"))
        known += (str(file.parent) for file in Path(name).expanduser().parent.glob("*/config.json"))
    near = get_close_matches(name, known, 1, 0.7)
    return f"; did you mean {near[0]}?" if near and near != [name] else ""


def _content_revision(files: list[Path], cache_dir: Path) -> str:
    """Digest the files, so that copies on different hosts agree. A file is read again only once it is touched."""
    stats = [file.stat() for file in files]
    key = digest_of([(stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats])
    return disk_cached(cache_dir / "revisions", key, str, lambda: digest_of([file_digest(file) for file in files]))
