"""Keeps slow results in --cache-dir, each under a digest of all that it depends on."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")
log = logging.getLogger(__name__)


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headrace"


def digest_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]


def file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def disk_cached(folder: Path, key: str, kind: type[T], compute: Callable[[], T]) -> T:
    """Return the value stored under `key`, or compute and store it. A damaged or unwritable cache only costs time."""
    file = folder / f"{key}.json"
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=kind)
    value = compute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(msgspec.json.encode(value))
        os.replace(draft.name, file)
    except OSError as error:
        log.warning("cannot write to %s (%s), so every start will be slow; set --cache-dir", folder, error.strerror)
    return value
