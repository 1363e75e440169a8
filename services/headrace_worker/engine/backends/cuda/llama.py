"""The native forward pass of the Llama family."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from triton import next_power_of_2

from headrace_worker.engine.backends.cuda.attention import Heads, PagedAttention
from headrace_worker.engine.backends.cuda.batch import Inputs, StepShape
from headrace_worker.engine.backends.cuda.kernels import launch_options, tokenwise
from headrace_worker.engine.backends.cuda.linear import PLAIN, Linear, Method, multiply
from headrace_worker.engine.backends.cuda.weights import Weights, padded
from headrace_worker.engine.backends.torch.attention import Layer
from headrace_worker.engine.models.config import LlamaShape


class Llama:
    name = "native Triton"

    def __init__(self, shape: LlamaShape, weights: Weights, context: int, most_tokens: int) -> None:
        table = weights.embedding.weight
        self.vocab_size, self.logit_columns = shape.logits, padded(shape.logits)
        self.methods: dict[str, Method] = {}  # by the kind of product; the others take PLAIN
        size, scale = shape.head_dim, shape.head_dim**-0.5
        layers = [Heads(shape.heads, shape.kv_heads, size, size, Layer(scale, window, 0)) for window in shape.windows]
        self.attention = PagedAttention(layers, context, table.dtype, table.device)
        self._shape, self._weights, self._width = shape, weights, table.shape[1]
        self.given = table.new_zeros(most_tokens, self._width)
        # The angles are rounded to float32 as in transformers. Their cosines are worked out on the device, which the
        # fingerprint covers.
        positions = torch.arange(context, dtype=torch.float32, device=table.device)
        angles = torch.outer(positions, positions.new_tensor(shape.inv_freq))
        self._rotations = torch.cat([angles.cos(), angles.sin()], 1) * shape.rope_scale

    def products(self, shapes: Iterable[StepShape]) -> dict[str, tuple[int, list[Linear]]]:
        """Each kind of product in steps of these shapes, with its rows and every matrix that it is used for."""
        sizes = {(shape.tokens, shape.outputs) for shape in shapes}
        inner = [it for block in self._weights.blocks for it in (block.qkv, block.out, block.gate_up, block.down)]
        uses = [(rows, linear) for rows in {tokens for tokens, _ in sizes} for linear in inner]
        if head := self._weights.head:
            uses += [(rows, head) for rows in {outputs for _, outputs in sizes}]
        alike: dict[tuple[str, int], list[Linear]] = defaultdict(list)
        for rows, linear in uses:
            alike[linear.kind(rows), rows].append(linear)
        return {kind: (rows, linears) for (kind, rows), linears in alike.items()}

    def forward(self, inputs: Inputs, logits: Tensor) -> None:
        weights, tokens = self._weights, len(inputs.tokens)
        residual, update = self.given.new_empty(tokens, self._width), None
        embedding = inputs.tokens, weights.embedding.weight, self.given, residual
        tokenwise.embed[(tokens,)](*embedding, self._width, next_power_of_2(self._width))
        mixed = residual.new_zeros(tokens, padded(self._shape.heads * self._shape.head_dim))
        for layer, block in enumerate(weights.blocks):
            qkv = self._linear(self._add_and_norm(residual, update, block.attention_gains), block.qkv)
            self._rope_and_store(layer, inputs, qkv, block.head_gains)
            self.attention.attend(layer, inputs, qkv, mixed)
            normed = self._add_and_norm(residual, self._linear(mixed, block.out), block.mlp_gains)
            update = self._linear(self._linear(normed, block.gate_up), block.down)
        final = self._add_and_norm(residual, update, weights.final_gains).index_select(0, inputs.outputs)
        if weights.head:
            self._linear(final, weights.head, logits)
        else:
            logits.copy_(final)

    def _linear(self, inputs: Tensor, linear: Linear, outputs: Tensor | None = None) -> Tensor:
        return multiply(inputs, linear, self.methods.get(linear.kind(len(inputs)), PLAIN), outputs)

    def _add_and_norm(self, residual: Tensor, update: Tensor | None, gains: Tensor) -> Tensor:
        normed = torch.empty_like(residual)
        tokenwise.add_and_norm[(len(residual),)](
            *(residual, update, gains, normed, self._shape.norm_eps),
            *(self._shape.hidden, self._width, next_power_of_2(self._width)),
            num_warps=8,
            **launch_options(residual.device),
        )
        return normed

    def _rope_and_store(self, layer: int, inputs: Inputs, qkv: Tensor, head_gains: Tensor | None) -> None:
        shape, pools = self._shape, self.attention.pools[2 * layer : 2 * layer + 2]
        together = shape.kv_heads & -shape.kv_heads
        tokenwise.rope_and_store[len(qkv), (shape.heads + 2 * shape.kv_heads) // together](
            *(qkv, head_gains, self._rotations, inputs.positions, inputs.slots, *pools, shape.norm_eps),
            *(
                shape.heads,
                shape.kv_heads,
                shape.head_dim,
                qkv.stride(0),
                next_power_of_2(shape.head_dim // 2),
                together,
            ),
            num_warps=2,
            **launch_options(qkv.device),
        )
