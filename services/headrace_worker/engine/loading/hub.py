"""Reads a repository on Hugging Face: from its cache where that is enough, so that a restart needs no network."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import IO, NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.models.weights import Stored

log = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """One commit of a repository, and the folder in the cache where its files are or will be."""

    repository: str
    folder: Path

    @property
    def commit(self) -> str:
        return self.folder.name

    def files(self) -> list[Path]:
        with asking(self.repository, self.commit):
            return [self.folder / it for it in huggingface_hub.list_repo_files(self.repository, revision=self.commit)]

    def download(self, files: Sequence[Path]) -> None:
        if absent := [self._name(file) for file in files if not file.is_file()]:
            log.info("downloading %s", self.repository)
            with asking(self.repository, self.commit):
                huggingface_hub.snapshot_download(self.repository, revision=self.commit, allow_patterns=absent)

    def download_if_there(self, file: Path) -> None:
        """Download a file that the repository may lack. Without a network, the cache's word is taken."""
        if not file.is_file():
            names = [self._name(file), "config.json"]  # the library warns if nothing matches
            with asking(self.repository, self.commit), disable_progress_bars():
                huggingface_hub.snapshot_download(self.repository, revision=self.commit, allow_patterns=names)

    def size(self, file: Path) -> int:
        with asking(self.repository, self.commit):
            url = huggingface_hub.hf_hub_url(self.repository, self._name(file), revision=self.commit)
            return huggingface_hub.get_hf_file_metadata(url).size or 0

    def header(self, file: Path) -> dict[str, Stored]:
        """List the arrays of a safetensors file that is not here. They cannot be read."""
        with asking(self.repository, self.commit):
            found = huggingface_hub.parse_safetensors_file_metadata(
                self.repository, self._name(file), revision=self.commit
            )
        return {name: Stored(file, -1, it.dtype, tuple(it.shape)) for name, it in found.tensors.items()}

    @contextmanager
    def open(self, file: Path) -> Iterator[IO[bytes]]:
        """Open a file that is not here. Only the parts that are read are fetched."""
        path = f"{self.repository}@{self.commit}/{self._name(file)}"
        with asking(self.repository, self.commit), huggingface_hub.HfFileSystem().open(path, "rb") as stream:
            yield stream

    def _name(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix()


def cached(repository: str, revision: str | None) -> Snapshot:
    """Find where the cache has a revision's files. It may have none of them."""
    with asking(repository, revision):
        validate_repo_id(repository)
    root, commit = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}"), revision or "main"
    with suppress(OSError):
        commit = (root / "refs" / commit).read_text().strip()
    return Snapshot(repository, root / "snapshots" / commit)


def fetch(repository: str, revision: str | None, patterns: Sequence[str]) -> Snapshot:
    """Ask which commit a revision is, and download its top-level files that match."""
    with asking(repository, revision):
        # Asking for a file records the commit, even if there is no such file. That is how transformers finds it, and
        # a mirror may answer a question about the whole repository with another commit, which it cannot serve.
        with suppress(errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(repository, "config.json", revision=revision)
        commit = cached(repository, revision).commit
        folder = huggingface_hub.snapshot_download(
            repository, revision=commit, allow_patterns=list(patterns), ignore_patterns="*/*"
        )
    return Snapshot(repository, Path(folder))


@contextmanager
def asking(name: str, revision: str | None) -> Iterator[None]:
    """Turn the hub's errors into ones that say what to do."""
    try:
        yield
    except LoadError:
        raise
    except errors.HFValidationError as error:
        raise LoadError(f"{name} is neither a folder nor a Hugging Face model name; check it{_near(name)}") from error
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
