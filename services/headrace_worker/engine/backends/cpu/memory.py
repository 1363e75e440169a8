"""Memory for the kernels."""

import errno
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_HUGE = 2 << 20


class Block:
    """Zeroed and aligned. It costs memory only where it is touched, in huge pages if the system has them."""

    def __init__(self, size: int) -> None:
        alignment = _HUGE if size >= _HUGE else 1
        try:
            self._map = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"cannot map {size >> 20} MB") if error.errno == errno.ENOMEM else error from error
        with suppress(AttributeError, OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(self._map, np.uint8)
        skipped = -whole.ctypes.data % alignment
        self.bytes = whole[skipped : skipped + size]
        self.address: int = self.bytes.ctypes.data

    @property
    def floats(self) -> NDArray[np.float32]:
        return self.bytes.view(np.float32)

    def discard(self) -> None:
        self._map.madvise(mmap.MADV_DONTNEED)
