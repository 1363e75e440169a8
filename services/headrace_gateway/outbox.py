"""Holds what a client has yet to read. A long reply waits in a temporary file, so a slow reader costs no memory."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Self

from headrace.event_loop import LARGE, Quota, current_tenant
from headrace.requests.errors import RETRY_SOON, ApiError

PIECE = 1 << 16  # bytes; the most that is sent before the client has to keep up
_DISK_RESERVE = 1 << 30  # Redis may be on the same disk


class Outbox:
    """A queue of bytes. Beyond the first 256 KiB they count against the tenant's share of `quota`."""

    def __init__(self, quota: Quota) -> None:
        self.size = 0
        self._quota, self._tenant, self._charged = quota, current_tenant(), 0
        self._file: IO[bytes] | None = None
        self._filed = 0  # the file has the first bytes, and memory the rest
        self._parts: list[bytes] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def add(self, data: bytes) -> None:
        if self.size + len(data) > LARGE:
            self._charge(self.size + len(data))
        self.size += len(data)
        self._parts.append(data)
        if self.size - self._filed > LARGE:
            with suppress(OSError):  # with no room on the disk, they stay in memory
                self._move_to_file()

    def pieces(self) -> Iterator[bytes]:
        for start in range(0, self._filed, PIECE):
            assert self._file
            self._file.seek(start)
            yield self._file.read(min(PIECE, self._filed - start))
        for part in self._parts:
            for start in range(0, len(part), PIECE):
                yield part[start : start + PIECE]

    def clear(self) -> None:
        if self._charged:
            self._quota.release(self._tenant, self._charged)
        if self._file:
            with suppress(OSError):  # it tries once more to write what a full disk refused
                self._file.close()
        self._file, self._parts = None, []
        self.size = self._filed = self._charged = 0

    def _charge(self, size: int) -> None:
        self._quota.release(self._tenant, self._charged)
        if not self._quota.try_acquire(self._tenant, size):
            self._charged, unread = 0, self._quota.held[self._tenant]
            message = (
                f"this tenant's clients have yet to read {unread} bytes of replies, this one has at least {size}, and "
                f"the limit is {self._quota.each} (--max-unread-bytes); read or close those, and ask again"
            )
            raise ApiError(429, message, code="unread_replies", headers=RETRY_SOON)
        self._charged = size

    def _move_to_file(self) -> None:
        if shutil.disk_usage(tempfile.gettempdir()).free < self.size - self._filed + _DISK_RESERVE:
            return
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        self._file.seek(self._filed)
        self._file.writelines(self._parts)
        self._file.flush()
        self._filed, self._parts = self.size, []
