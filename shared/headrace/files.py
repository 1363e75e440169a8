"""The file store: a folder, or any place that fsspec can reach.

A name is written once and means nothing until a record in Redis points to it. So no store needs atomic renames, and a
writer that dies or loses a race harms nobody.
"""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from headrace.service import CannotStart
from headrace.settings.common import StoreSettings

T = TypeVar("T")

CHUNK = 1 << 20


class StoreError(Exception):
    """The file store cannot serve now. The message names no path, since clients read it."""


class Missing(StoreError):
    """The file store has nothing of this name."""


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self.size = 0
        self._file = file
        self._pending = bytearray()

    async def write(self, data: bytes) -> None:
        self.size += len(data)
        self._pending += data
        if len(self._pending) >= CHUNK:
            await self.flush()

    async def flush(self) -> None:
        data, self._pending = self._pending, bytearray()
        await _do(self._file.write, data)


class FileStore:
    def __init__(self, settings: StoreSettings) -> None:
        url = settings.files_url or str(settings.data_dir.expanduser().absolute() / "files")
        try:
            self._system, root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise CannotStart(f"--files-url cannot be used: {error}") from error
        self._root = root.rstrip("/")
        self._local = isinstance(self._system, LocalFileSystem)

    @asynccontextmanager
    async def writing(self, name: str) -> AsyncIterator[Writer]:
        """Open a new file for writing. What was written survives a power cut once the block has ended."""
        file = await _do(self._create, self._path(name))
        try:
            yield (writer := Writer(file))
            await writer.flush()
            if self._local:
                await _do(_sync, file, Path(self._path(name)).parents[: name.count("/") + 2])
            await _do(file.close)
        except BaseException:
            with suppress(StoreError):
                await _do(file.close)
            raise

    async def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        data: bytes = await _do(lambda: self._system.cat_file(self._path(name), start=start, end=end))
        if end is not None and len(data) != end - (start or 0):
            raise Missing("a file in the file store is shorter than when it was written")
        return data

    async def chunks(self, name: str, size: int) -> AsyncGenerator[bytes, None]:
        for start in range(0, size, CHUNK):
            yield await self.read(name, start, min(start + CHUNK, size))

    async def remove(self, name: str) -> None:
        """Remove a file, or a folder with all that is in it. A missing one is no error."""
        with suppress(Missing):
            await _do(lambda: self._system.rm(self._path(name), recursive=True))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _create(self, path: str) -> IO[bytes]:
        if self._local:
            for folder in reversed([it for it in Path(path).parents if not it.exists()]):
                folder.mkdir(mode=0o700, exist_ok=True)  # prompts and answers are for this user alone
        else:
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
        file: IO[bytes] = self._system.open(path, "wb")
        return file


def _sync(file: IO[bytes], folders: tuple[Path, ...]) -> None:
    file.flush()
    os.fsync(file.fileno())
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


async def _do(work: Callable[..., T], *arguments: Any) -> T:
    """Run a blocking call of the store on a thread, and turn its errors into StoreError."""
    try:
        return await asyncio.to_thread(work, *arguments)
    except FileNotFoundError as error:
        advice = "every gateway and aggregator needs the same --files-url or --data-dir"
        raise Missing(f"a file is missing from the file store; {advice}") from error
    except Exception as error:  # each of fsspec's stores has errors of its own
        reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__
        raise StoreError(f"the file store failed: {reason}") from error
