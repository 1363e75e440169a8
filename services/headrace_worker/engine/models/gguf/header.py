"""Reads a GGUF file's header from a stream.

The gguf package's reader needs the whole file on disk, and takes seconds over a vocabulary.
"""

import math
import struct
from pathlib import Path
from typing import IO, Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.models.weights import require_whole

_LONGEST = 256 << 20  # bytes; a vocabulary of 250,000 tokens takes about 15 MB
_NUMBERS = {
    GGUFValueType[name]: code
    for name, code in {
        **{"UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i"},
        **{"UINT64": "Q", "INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?"},
    }.items()
}


class TensorInfo(NamedTuple):
    path: Path
    start: int
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # rows first

    @property
    def row_bytes(self) -> int:
        numbers, size = GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // numbers * size


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(stream: IO[bytes], path: Path) -> Header:
    """Read the header of the file that is, or will be, at `path`."""
    if stream.read(4) != b"GGUF":
        raise LoadError(f"{path} is not a GGUF file; download it again")
    try:
        return _Parser(stream).header(path)
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise LoadError(f"{path} is damaged ({one_line(error)}); download it again") from error


class _Parser:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._at = stream, 4

    def header(self, path: Path) -> Header:
        if (version := self._number("I")) not in (2, 3):
            raise LoadError(f"{path} is GGUF of version {version}; only little-endian files of 2 and 3 are read")
        tensor_count, key_count = self._numbers("Q", 2)
        metadata = {self._text(): self._values(1)[0] for _ in range(key_count)}
        listed = [
            (self._text(), self._numbers("Q", self._number("I")), self._number("I"), self._number("Q"))
            for _ in range(tensor_count)
        ]
        data = self._at + -self._at % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        tensors = {}
        for name, sizes, kind, offset in listed:
            if kind not in GGML_QUANT_SIZES:
                raise LoadError(f"its tensor {name} has the unknown type {kind}; choose another quantization")
            tensors[name] = it = TensorInfo(path, data + offset, GGMLQuantizationType(kind), tuple(sizes[::-1]))
            if it.shape[-1] % GGML_QUANT_SIZES[it.kind][0]:
                raise ValueError(f"the rows of {name} are not whole blocks")
            require_whole(path, it.start + math.prod(it.shape[:-1]) * it.row_bytes)
        return Header(metadata, tensors)

    def _values(self, count: int | None = None) -> list[Any]:
        """Read a type and so many values of it. An array states its own count."""
        kind = GGUFValueType(self._number("I"))
        count = count or self._number("Q")
        if kind in _NUMBERS:
            return self._numbers(_NUMBERS[kind], count)
        return [self._text() if kind == GGUFValueType.STRING else self._values() for _ in range(count)]

    def _text(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> list[Any]:
        data = self._bytes(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data))

    def _bytes(self, count: int) -> bytes:
        self._at += count
        if self._at > _LONGEST:
            raise ValueError(f"its header is over {_LONGEST >> 20} MB")
        if len(data := self._stream.read(count)) < count:
            raise ValueError("it ends within its header")
        return data
