"""The file store: a folder, or any place that fsspec can reach.

A name is written once and means nothing until a record in Redis points to it. So no store needs atomic renames, and a
writer that dies or loses a race harms nobody.
"""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from headrace.disk import DISK_FULL, Disk
from headrace.observability.diagnosis.findings import size
from headrace.service import CannotStart
from headrace.settings.common import StoreSettings

T = TypeVar("T")

CHUNK = 1 << 20
_OPEN_FILES = Path("/proc/self/fd")
_MAKE_ROOM = "delete files, or free some space on that disk"


class StoreError(Exception):
    """The file store cannot serve now. The message names no path, since clients read it."""


class Missing(StoreError):
    """The file store has nothing of this name."""


class NoRoom(StoreError):
    """The store's disk is full, or a write would take some of the reserve that is left to Redis."""


class Writer:
    def __init__(self, file: "IO[bytes] | _LocalFile | _RemoteFile") -> None:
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
        if data:
            await _do(self._file.write, data)


class FileStore:
    """Reads and writes named files: uploads, batches' outputs, media and packs."""

    def __init__(self, settings: StoreSettings) -> None:
        url = settings.files_url or str(settings.data_dir.expanduser().absolute() / "files")
        try:
            self._system, root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise CannotStart(f"--files-url cannot be used: {error}") from error
        self._root = root.rstrip("/")
        self._local = isinstance(self._system, LocalFileSystem)
        self._reserve_mb = settings.disk_reserve_mb

    @asynccontextmanager
    async def writing(self, name: str, expected: int = 0) -> AsyncIterator[Writer]:
        """Open a new file for writing. It survives a power cut once the block has ended, and is gone if that fails.

        Raises NoRoom rather than use a local disk's reserve, and does so at once if `expected` bytes would.
        """
        path = self._path(name)
        file: _LocalFile | _RemoteFile
        if self._local:
            file = await _do(_LocalFile, Path(path), name.count("/") + 2, self._reserve_mb, expected)
        else:
            file = await _do(_RemoteFile, self._system, path)
        try:
            yield (writer := Writer(file))
            await writer.flush()
            await _do(file.commit)
        except BaseException:
            with suppress(StoreError):
                await _do(file.discard)
            raise

    async def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        data: bytes = await _do(lambda: self._system.cat_file(self._path(name), start=start, end=end))
        if end is not None and len(data) != end - (start or 0):
            raise Missing("a file in the file store is shorter than when it was written")
        return data

    async def chunks(self, name: str, size: int) -> AsyncGenerator[bytes, None]:
        for start in range(0, size, CHUNK):
            yield await self.read(name, start, min(start + CHUNK, size))

    @property
    def folder(self) -> Path | None:
        """The store's folder, if it is on this machine."""
        return Path(self._root) if self._local else None

    async def remove(self, name: str) -> None:
        """Remove a file, or a folder with all that is in it. A missing one is no error."""
        with suppress(Missing):
            await _do(lambda: self._system.rm(self._path(name), recursive=True))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"


class _RemoteFile:
    """A new file in one of fsspec's stores."""

    def __init__(self, system: Any, path: str) -> None:
        if (bucket := path.partition("/")[0]) and not system.exists(bucket):  # `makedirs` would create it
            raise StoreError("the file store's bucket does not exist; create it, or correct --files-url")
        system.makedirs(path.rpartition("/")[0], exist_ok=True)
        self._system, self._path, self._file = system, path, system.open(path, "wb")

    def write(self, data: bytearray) -> None:
        self._file.write(data)

    def commit(self) -> None:
        self._file.close()

    def discard(self) -> None:
        try:
            self._file.close()
        finally:
            self._system.rm(self._path)


class _LocalFile:
    """A new file on a local disk. Where Linux can, it has no name until it is whole, so a kill leaves nothing."""

    _turn = threading.Lock()  # or many writers could each find room for their chunk, and take the reserve together

    def __init__(self, path: Path, depth: int, reserve_mb: int | None, expected: int) -> None:
        self._path, self._folders, self._reserve_mb = path, path.parents[:depth], reserve_mb
        for folder in reversed([it for it in path.parents if not it.exists()]):
            folder.mkdir(mode=0o700, exist_ok=True)  # prompts and answers are for this user alone
        if expected > max((disk := Disk.of(path.parent, reserve_mb)).room, 0):
            raise _no_room(disk, f"has room for {max(disk.room, 0)} bytes, and not for {expected},")
        self._unnamed = _open_unnamed(path.parent)
        self._file = self._unnamed or path.open("wb")

    def write(self, data: bytearray) -> None:
        with self._turn:
            if len(data) > (disk := Disk.of(self._file.fileno(), self._reserve_mb)).room:
                raise _no_room(disk, "has no room")
            self._file.write(data)
            self._file.flush()

    def commit(self) -> None:
        with self._file as file:
            if self._unnamed:
                self._path.unlink(missing_ok=True)
                with _opened(_OPEN_FILES) as open_files:
                    os.link(str(file.fileno()), self._path, src_dir_fd=open_files)
            os.fsync(file.fileno())
        for folder in self._folders:
            with _opened(folder) as descriptor:
                os.fsync(descriptor)

    def discard(self) -> None:
        if not self._unnamed:
            self._path.unlink(missing_ok=True)
        self._file.close()


def _open_unnamed(folder: Path) -> IO[bytes] | None:
    """Open a file that has no name yet, or return None where the system has none, as on macOS or NFS."""
    if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _no_room(disk: Disk, lack: str) -> NoRoom:
    reserve = f"the {size(disk.reserve)} that are left to Redis (--disk-reserve-mb)"
    return NoRoom(f"the file store's disk is too full: it {lack} beside {reserve}; {_MAKE_ROOM}")


async def _do(work: Callable[..., T], *arguments: Any) -> T:
    """Run a blocking call of the store on a thread, and turn its errors into StoreError."""
    try:
        return await asyncio.to_thread(work, *arguments)
    except StoreError:
        raise
    except FileNotFoundError as error:
        advice = "every gateway and aggregator needs the same --files-url or --data-dir"
        raise Missing(f"a file is missing from the file store; {advice}") from error
    except Exception as error:  # each of fsspec's stores has errors of its own
        reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise NoRoom(f"the file store's disk is full: {reason}; {_MAKE_ROOM}") from error
        raise StoreError(f"the file store failed: {reason}") from error
