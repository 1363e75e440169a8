"""Takes a checkpoint straight to the device, joined and padded as the kernels want it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from headrace_worker.engine.backends.cuda.linear import PLAIN, Linear
from headrace_worker.engine.models.config import LlamaShape
from headrace_worker.engine.models.weights import StorageFormat, WeightFiles

_DTYPES = {StorageFormat.BF16: torch.bfloat16, StorageFormat.F16: torch.float16, StorageFormat.F32: torch.float32}


class Tensors(Protocol):
    """A model's tensors, by their names in a checkpoint."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...


class CheckpointTensors(WeightFiles):
    def read(self, name: str, *shape: int) -> Tensor:
        values, stored = self.raw(name, *shape)
        return torch.from_numpy(np.array(values).view(np.uint8)).view(_DTYPES[stored])


class Block(NamedTuple):
    attention_gains: Tensor
    qkv: Linear
    head_gains: Tensor | None
    out: Linear
    mlp_gains: Tensor
    gate_up: Linear
    down: Linear


def padded(size: int) -> int:
    return size + -size % PLAIN.depth


class Padded:
    """Every width is padded with zeros, which stay zeros through each layer."""

    def __init__(self, tensors: Tensors, dtype: torch.dtype, device: torch.device) -> None:
        self._tensors, self._like = tensors, torch.empty(0, dtype=dtype, device=device)

    def _vector(self, name: str, size: int) -> Tensor:
        vector = self._like.new_zeros(padded(size))
        vector[:size] = self._tensors.read(name, size)
        return vector

    def _linear(self, depth: int, parts: Sequence[tuple[str, int]], gated: bool = False) -> Linear:
        """Join these layers, each given with its outputs: one behind the other, or if `gated` row by row in turns."""
        columns = 2 * padded(parts[0][1]) if gated else padded(sum(size for _, size in parts))
        weight, start = self._like.new_zeros(columns, padded(depth)), 0
        bias = self._like.new_zeros(columns) if any(f"{name}.bias" in self._tensors for name, _ in parts) else None
        for number, (name, size) in enumerate(parts):
            own = slice(number, 2 * size, 2) if gated else slice(start, start + size)
            weight[own, :depth] = self._tensors.read(f"{name}.weight", size, depth).to(weight.device)
            if bias is not None and f"{name}.bias" in self._tensors:
                bias[own] = self._tensors.read(f"{name}.bias", size).to(bias.device)
            start += size
        return Linear(weight, bias, gated)


class Weights(Padded):
    def __init__(self, shape: LlamaShape, tensors: Tensors, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(tensors, dtype, device)
        self._shape = shape
        self.embedding = self._linear(shape.hidden, [("embed_tokens", shape.vocab_size)])
        self.blocks = [self._block(f"layers.{index}") for index in range(len(shape.windows))]
        self.final_gains = self._gains("norm")
        self.head = None if shape.headless else self.embedding
        if self.head and not shape.tied:
            self.head = self._linear(shape.hidden, [("lm_head", shape.vocab_size)])

    def _block(self, name: str) -> Block:
        shape, attention, mlp = self._shape, f"{name}.self_attn", f"{name}.mlp"
        queries, keys, head_gains = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim, None
        if f"{attention}.q_norm.weight" in self._tensors:
            norms = [self._tensors.read(f"{attention}.{part}_norm.weight", shape.head_dim) for part in "qk"]
            head_gains = torch.stack(norms).to(self._like)
        qkv = [(f"{attention}.q_proj", queries), (f"{attention}.k_proj", keys), (f"{attention}.v_proj", keys)]
        gate_up = [(f"{mlp}.gate_proj", shape.intermediate), (f"{mlp}.up_proj", shape.intermediate)]
        return Block(
            self._gains(f"{name}.input_layernorm"),
            self._linear(shape.hidden, qkv),
            head_gains,
            self._linear(queries, [(f"{attention}.o_proj", shape.hidden)]),
            self._gains(f"{name}.post_attention_layernorm"),
            self._linear(shape.hidden, gate_up, gated=True),
            self._linear(shape.intermediate, [(f"{mlp}.down_proj", shape.hidden)]),
        )

    def _gains(self, name: str) -> Tensor:
        return self._vector(f"{name}.weight", self._shape.hidden)
