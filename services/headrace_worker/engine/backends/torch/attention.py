"""Paged attention in torch operations, which is the Triton kernel's reference, and its hook into transformers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from headrace_worker.engine.interface import Unfit
from headrace_worker.engine.paged.runner import PAGE, Span

_MOST_GATHERED = 1 << 16  # keys copied out of the pool for one call

IMPLEMENTATION = "headrace"


class Layer(NamedTuple):
    """What one layer asks of attention."""

    scale: float
    window: int  # how many positions a token sees, itself included; 0 for all
    softcap: float  # 0 for none


# Takes the step's queries, keys and values, each [tokens, heads, width], and returns the same layout.
Attend = Callable[[Tensor, Tensor, Tensor, Layer], Tensor]


def _hook(
    module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The function that a transformers layer calls for attention. It passes the work on to `attend`."""
    if attend is None:
        raise Unfit("its layers do not pass keywords on to attention")
    if attention_mask is not None:
        raise Unfit("it makes an attention mask of its own")
    if others.get("s_aux") is not None:
        raise Unfit("it has attention sinks")
    layer = Layer(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window or 0, softcap or 0.0)
    return attend(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), layer)[None], None


AttentionInterface.register(IMPLEMENTATION, _hook)


class _Group(NamedTuple):
    """Spans of one length and of similar contexts, which share a call with little padding."""

    rows: Tensor  # [spans * length]: their tokens in the flat batch
    slots: Tensor  # [spans * context]: their keys in the pool
    visible: Tensor  # [spans, 1, length, context]


class TorchAttention:
    """Attention for one step. The indices are worked out once for each window size, and serve all its layers."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans = spans
        self._device = device
        self._groups: dict[int, list[_Group]] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
        """`keys` and `values` are the layer's pool, [slots, heads, width], with this step's already in it."""
        if layer.window not in self._groups:
            self._groups[layer.window] = list(self._plan(layer.window))
        output = query.new_empty(*query.shape[:2], values.shape[-1])
        for group in self._groups[layer.window]:
            output.index_copy_(0, group.rows, _attend(query, keys, values, layer, group))
        return output

    def _plan(self, window: int) -> Iterator[_Group]:
        alike: defaultdict[tuple[int, int], list[tuple[Span, int, int]]] = defaultdict(list)
        row = 0
        for span in self._spans:
            first = max(span.start - window + 1, 0) if window else 0
            length = len(span.tokens)
            alike[length, max((span.start + length - first).bit_length(), 6)].append((span, row, first))
            row += length
        for (length, bits), members in alike.items():
            most = max(_MOST_GATHERED >> bits, 1)
            for at in range(0, len(members), most):
                yield self._group(members[at : at + most], length, window)

    def _group(self, members: list[tuple[Span, int, int]], length: int, window: int) -> _Group:
        context = max(span.start + length - first for span, _, first in members)
        rows = np.array([row for _, row, _ in members])[:, None] + np.arange(length)
        asking = np.array([span.start for span, _, _ in members])[:, None] + np.arange(length)
        seen = np.array([first for _, _, first in members])[:, None] + np.arange(context)
        # Padding repeats the last key: a slot that was never written may hold NaN, which no mask hides.
        held = np.minimum(seen, asking[:, -1:])
        pages = np.stack([np.asarray(span.pages)[at // PAGE] for (span, _, _), at in zip(members, held, strict=True)])
        asking_at, seen_at = self._tensor(asking)[:, None, :, None], self._tensor(seen)[:, None, None, :]
        visible = seen_at <= asking_at
        if window:
            visible &= seen_at > asking_at - window
        return _Group(self._tensor(rows.ravel()), self._tensor((pages * PAGE + held % PAGE).ravel()), visible)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _attend(query: Tensor, keys: Tensor, values: Tensor, layer: Layer, group: _Group) -> Tensor:
    spans, _, length, context = group.visible.shape
    heads, kv_heads = query.shape[1], keys.shape[1]
    # The heads that share a key become further rows of one head, so that no key is repeated.
    asked = query.index_select(0, group.rows).view(spans, length, heads, -1).transpose(1, 2)
    asked = asked.reshape(spans, kv_heads, heads // kv_heads * length, -1)
    visible = group.visible.repeat(1, 1, heads // kv_heads, 1) if length > 1 else group.visible
    key = keys.index_select(0, group.slots).view(spans, context, kv_heads, -1).transpose(1, 2)
    value = values.index_select(0, group.slots).view(spans, context, kv_heads, -1).transpose(1, 2)
    if layer.softcap:
        scores = torch.tanh((asked @ key.mT).float() * (layer.scale / layer.softcap)) * layer.softcap
        mixed = scores.masked_fill_(~visible, -torch.inf).softmax(-1).to(value.dtype) @ value
    else:
        mixed = scaled_dot_product_attention(asked, key, value, visible, scale=layer.scale)
    return mixed.reshape(spans, heads, length, -1).transpose(1, 2).reshape(spans * length, heads, -1)
