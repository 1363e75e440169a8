"""A checkpoint's tensors, read by rows. Floats stay as they are stored: a float32 copy would double the memory."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.models.config import LlamaShape


class StorageFormat(IntEnum):
    """How a checkpoint holds its numbers."""

    BF16 = 0
    F16 = 1
    F32 = 2


ALL = slice(None)
_LONGEST_HEADER = 100_000_000  # safetensors' own limit
_DTYPES = {  # numpy has no bfloat16 or 8-bit floats, so their bits are read as integers
    **{"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8", "F8_E4M3": "u1", "F8_E5M2": "u1", "F8_E8M0": "u1"},
    **{"BOOL": "?", "U8": "u1", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"},
}
_FORMATS = {np.dtype(_DTYPES[it.name]): it for it in StorageFormat}


class Stored(NamedTuple):
    """An array in a file, which need not have been downloaded until it is read."""

    path: Path
    start: int
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    bits: int = 16

    def read(self, rows: slice = ALL) -> NDArray[Any]:
        """Map these rows from the file, for as long as the array lives."""
        if self.dtype not in _DTYPES:
            raise LoadError(f"{self.path} has tensors of the type {self.dtype}, which cannot be read")
        return np.asarray(np.memmap(self.path, _DTYPES[self.dtype], "r", self.start, self.shape or (1,))[rows])


class Computed(NamedTuple):
    """A tensor whose rows are worked out when they are read: reordered, dequantized or merged."""

    read: Callable[[slice], NDArray[Any]]
    shape: tuple[int, ...]
    bits: int


Weight = Stored | Computed


def widened(values: NDArray[Any]) -> NDArray[np.float32]:
    """Convert what a Weight has read to float32."""
    if values.dtype == _DTYPES["BF16"]:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def require_whole(path: Path, size: int) -> None:
    if path.is_file() and path.stat().st_size < size:
        raise LoadError(f"{path} is cut short; download it again")


def read_safetensors(path: Path) -> dict[str, Stored]:
    """List the arrays in a safetensors file."""
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(size, _LONGEST_HEADER)))
        header.pop("__metadata__", None)
        require_whole(path, 8 + size + max((it["data_offsets"][1] for it in header.values()), default=0))
        return {
            name: Stored(path, 8 + size + it["data_offsets"][0], it["dtype"], tuple(it["shape"]))
            for name, it in header.items()
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"{path} is not a readable safetensors file: {one_line(error)}") from error


class WeightFiles:
    """A model's tensors in transformers' layout, whatever its format. Safe to read from several threads.

    `named` has them by their full names. The methods take names without the leading `model.` or `model.text_model.`.
    """

    def __init__(self, source: Mapping[str, Weight] | Sequence[Path]) -> None:
        """Take the tensors, or safetensors files that hold them as they are."""
        if not isinstance(source, Mapping):
            source = {name: it for path in source for name, it in read_safetensors(path).items()}
        self.named = source
        self._tensors = {name.removeprefix("model.").removeprefix("text_model."): it for name, it in source.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def bits(self, name: str) -> int:
        """Return 4 if each run of 32 columns has at most 16 evenly spaced levels, 8 if otherwise quantized, or 16."""
        return self._tensors[name].bits if name in self._tensors else 16

    def parameters(self) -> Counter[int]:
        """Count the parameters by their `bits`."""
        counts: Counter[int] = Counter()
        for tensor in self.named.values():
            counts[tensor.bits] += math.prod(tensor.shape)
        return counts

    def raw(self, name: str, *shape: int, rows: slice = ALL) -> tuple[NDArray[Any], StorageFormat]:
        """Return these rows of a tensor: as they are stored if they are plain floats, and otherwise in float32."""
        values = self._find(name, shape).read(rows)
        return values.reshape(len(values), *shape[1:]), _FORMATS[values.dtype]

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        return widened(self.raw(name, *shape)[0])

    def require(self, shape: LlamaShape) -> None:
        """Raise LoadError unless such a model's layers have every tensor, and no other. This reads none of them."""
        layers = dict(_llama_layers(shape))
        for name, size in layers.items():
            self._find(f"{name}.weight", size)
        for name in self._tensors:
            layer, _, part = name.rpartition(".")
            inside = layer in layers or ".".join([*name.split(".")[:2], "input_layernorm"]) in layers
            known = layer in layers or layer.endswith(("self_attn.q_norm", "self_attn.k_norm"))
            if inside and not (known and part in ("weight", "bias")) and not layer.endswith("rotary_emb"):
                raise LoadError(f"its tensor {name} is not understood, and its answers could be wrong without it")

    def _find(self, name: str, shape: tuple[int, ...]) -> Weight:
        if name not in self._tensors:
            raise LoadError(f"the checkpoint has no tensor {name}")
        tensor = self._tensors[name]
        if isinstance(tensor, Stored) and tensor.dtype not in StorageFormat.__members__:
            raise LoadError(f"the kernels read BF16, F16 and F32 weights, and {name} is {tensor.dtype}")
        stated = tensor.shape
        if shape != (stated if len(stated) < 3 else (stated[0], math.prod(stated[1:]))):  # a convolution's
            raise LoadError(f"{name} has the shape {list(stated)}, and the model's config implies {list(shape)}")
        return tensor


def _llama_layers(shape: LlamaShape) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    block = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (shape.intermediate, hidden),
        "mlp.up_proj": (shape.intermediate, hidden),
        "mlp.down_proj": (hidden, shape.intermediate),
    }
    yield "embed_tokens", (shape.vocab_size, hidden)
    yield from ((f"layers.{index}.{name}", it) for index in range(len(shape.windows)) for name, it in block.items())
    yield "norm", (hidden,)
    if not (shape.tied or shape.headless):
        yield "lm_head", (shape.vocab_size, hidden)
