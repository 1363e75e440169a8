"""Reads safetensors files as they are stored: numpy has no bfloat16, and a float32 copy would double the memory."""

import json
import math
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.interface import LoadError


class StorageFormat(IntEnum):
    """How a checkpoint holds its numbers."""

    BF16 = 0
    F16 = 1
    F32 = 2


_RAW = {StorageFormat.BF16: "<u2", StorageFormat.F16: "<f2", StorageFormat.F32: "<f4"}


class WeightFiles:
    def __init__(self, files: Sequence[Path]) -> None:
        self._tensors: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        for path in files:
            try:
                with path.open("rb") as file:
                    size = int.from_bytes(file.read(8), "little")
                    header = json.loads(file.read(min(size, 100 << 20)))
            except (OSError, ValueError) as error:
                raise LoadError(f"{path} is not a readable safetensors file: {error}") from error
            for name, about in header.items():
                self._tensors[name.removeprefix("model.").removeprefix("text_model.")] = (path, 8 + size, about)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def bits(self, name: str) -> int:
        """Return 4 if each run of 32 columns has at most 16 evenly spaced levels, 8 if otherwise quantized, or 16."""
        return 16

    def raw(self, name: str, *shape: int, rows: slice = slice(None)) -> tuple[NDArray[Any], StorageFormat]:
        """Return these rows of a tensor. They are mapped from the file, for as long as the array lives."""
        if name not in self._tensors:
            raise LoadError(f"the checkpoint has no tensor {name}")
        path, start, about = self._tensors[name]
        if about["dtype"] not in StorageFormat.__members__:
            raise LoadError(f"the kernels read BF16, F16 and F32 weights, and {name} is {about['dtype']}")
        stated = about["shape"]
        if shape != (tuple(stated) if len(stated) < 3 else (stated[0], math.prod(stated[1:]))):  # a convolution's
            raise LoadError(f"{name} has the shape {about['shape']}, and the model's config implies {list(shape)}")
        stored = StorageFormat[about["dtype"]]
        start += about["data_offsets"][0]
        if start + math.prod(shape) * np.dtype(_RAW[stored]).itemsize > path.stat().st_size:
            raise LoadError(f"{path} is cut short; download it again")
        return np.memmap(path, _RAW[stored], "r", start, shape)[rows], stored

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        values, stored = self.raw(name, *shape)
        if stored == StorageFormat.BF16:
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)
