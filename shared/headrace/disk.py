"""Measures a disk's free space, and the part of it that the file store leaves to Redis."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_DEFAULT_RESERVE = 256 << 20


@dataclass(frozen=True)
class Disk:
    free: int  # in bytes, like the reserve
    reserve: int

    @classmethod
    def of(cls, place: Path | int, reserve_mb: int | None = None) -> Self:
        """Measure the disk that holds a path or an open file. A small disk's default reserve is a quarter of it."""
        usage = os.statvfs(place)
        if not usage.f_blocks:  # some network and FUSE file systems report no size
            return cls(1 << 50, 0)
        default = min(_DEFAULT_RESERVE, usage.f_blocks * usage.f_frsize // 4)
        out_of_inodes = usage.f_files and not usage.f_favail
        free = 0 if out_of_inodes else usage.f_bavail * usage.f_frsize
        return cls(free, default if reserve_mb is None else reserve_mb << 20)

    @property
    def room(self) -> int:
        """The bytes that may still be written to the file store. It is negative once the reserve is in use."""
        return self.free - self.reserve
