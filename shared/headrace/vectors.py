"""Vectors as they are stored and sent: little-endian float32. Clients and gateways are installed without numpy."""

import struct
from collections.abc import Sequence

FLOAT_BYTES = 4


def as_floats(data: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(data) // FLOAT_BYTES}f", data))


def as_bytes(values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}f", *values)


def split(data: bytes, dimensions: int) -> list[bytes]:
    """Cut vectors that lie end to end apart."""
    size = FLOAT_BYTES * dimensions
    return [data[start : start + size] for start in range(0, len(data), size)]
