"""Runs a transformers decoder on a packed batch, with its keys and values in pages."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace_worker.engine.backends.torch.attention import IMPLEMENTATION, Attend, Layer, TorchAttention
from headrace_worker.engine.backends.torch.device import release_memory
from headrace_worker.engine.interface import Unfit
from headrace_worker.engine.paged.runner import EMBEDDED, PAGE, HostStep, Span, Step

# Takes the step's queries and a layer's pool of keys and of values.
PagedAttention = Callable[[Tensor, Tensor, Tensor, Layer], Tensor]


class LayerSample(NamedTuple):
    """What one token brings to one layer's attention. Each tensor is [heads, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    layer: Layer


class Packed(NamedTuple):
    """A step's spans, end to end."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each token's key and value go
    outputs: Tensor  # the tokens whose logits are wanted
    embeddings: Tensor | None = None  # a row for each token, which counts where that is EMBEDDED


def pack(spans: Sequence[Span]) -> tuple[list[int], list[int], list[int], list[int]]:
    """The fields of Packed."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    outputs: list[int] = []
    for span in spans:
        covered = range(span.start, span.start + len(span.tokens))
        tokens += span.tokens
        positions += covered
        slots += [span.pages[position // PAGE] * PAGE + position % PAGE for position in covered]
        outputs += range(len(tokens) - span.outputs, len(tokens))
    return tokens, positions, slots, outputs


class TorchRunner:
    name = "portable"
    overlaps = False

    def __init__(self, decoder: Any) -> None:
        """Takes over `decoder`, a transformers causal language model that is already on its device."""
        if not decoder.is_backend_compatible():
            raise Unfit("its attention does not go through transformers' attention interface")
        decoder.set_attn_implementation(IMPLEMENTATION)
        self.device: torch.device = decoder.device
        self.pages = 0
        self.vocab_size: int = decoder.config.get_text_config(decoder=True).vocab_size
        self.step_tokens = {"cpu": 256, "mps": 512}.get(self.device.type, 2048)
        self.hidden: int = decoder.get_input_embeddings().weight.shape[1]
        self._decoder = decoder
        self._selects_logits = "logits_to_keep" in inspect.signature(decoder.forward).parameters
        self._layers_run = 0
        self._pools: list[Tensor] = []  # each layer's keys, then its values: [slots, heads, width]
        self.samples = self._sample_layers()
        self.page_bytes = PAGE * sum(sample.key.nbytes + sample.value.nbytes for sample in self.samples)
        self.layers = len(self.samples)
        self.layout = repr([(it.key.dtype, tuple(it.key.shape), tuple(it.value.shape)) for it in self.samples])

    def allocate(self, pages: int) -> None:
        entries = [entry for sample in self.samples for entry in (sample.key, sample.value)]
        self._pools = [entry.new_empty(pages * PAGE, *entry.shape) for entry in entries]
        self.pages = pages

    def launch(self, spans: Sequence[Span]) -> Step:
        logits = self.forward(self.upload(spans), TorchAttention(spans, self.device))
        return HostStep(logits.float().cpu().numpy())

    def upload(self, spans: Sequence[Span]) -> Packed:
        fields = pack(spans)
        joined = torch.tensor([number for field in fields for number in field], device=self.device)
        tokens, positions, slots, outputs = joined.split([len(field) for field in fields])
        embeddings = None
        if given := [row for span in spans for row in span.embeddings]:
            embeddings = torch.zeros(len(tokens), self.hidden, device=self.device)
            embeddings[tokens == EMBEDDED] = torch.from_numpy(np.stack(given)).to(self.device)
        return Packed(tokens, positions, slots, outputs, embeddings)

    def forward(self, packed: Packed, attention: PagedAttention) -> Tensor:
        """The logits, [outputs, vocabulary], on the device."""
        pools = iter(self._pools)

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            keys, values = next(pools), next(pools)
            keys.index_copy_(0, packed.slots, key)
            values.index_copy_(0, packed.slots, value)
            self._layers_run += 1
            return attention(query, keys, values, layer)

        return self.decode(packed, attend)

    @torch.inference_mode()
    def copy_page(self, source: int, target: int) -> None:
        for pool in self._pools:
            pool[target * PAGE : (target + 1) * PAGE] = pool[source * PAGE : (source + 1) * PAGE]

    def export_pages(self, pages: Sequence[int], layers: range) -> memoryview:
        return export_pages([pool.view(self.pages, -1) for pool in self._pools], pages, layers)

    def import_pages(self, pages: Sequence[int], layers: range, data: bytes) -> None:
        import_pages([pool.view(self.pages, -1) for pool in self._pools], pages, layers, data)

    def layers_since(self, mark: int) -> int:
        """Count the layers that were run. On a GPU they may only be queued, and an export queues behind them."""
        return min(self._layers_run - mark, self.layers)

    def free_caches(self) -> None:
        if self.device.type == "cpu":
            self.allocate(self.pages)  # a fresh pool is not resident until it is written
        release_memory(self.device)

    def progress(self) -> int:
        return self._layers_run

    def close(self) -> None:
        self._pools, self._decoder = [], None
        release_memory(self.device)

    @torch.inference_mode()
    def decode(self, packed: Packed, attend: Attend) -> Tensor:
        selection = {"logits_to_keep": packed.outputs} if self._selects_logits else {}
        inputs = {"input_ids": packed.tokens[None]}
        if packed.embeddings is not None:
            rows = self._decoder.get_input_embeddings()(packed.tokens.clamp(min=0))
            rows = torch.where((packed.tokens == EMBEDDED)[:, None], packed.embeddings.to(rows.dtype), rows)
            inputs = {"inputs_embeds": rows[None]}
        logits: Tensor = self._decoder(
            **inputs,
            position_ids=packed.positions[None],
            use_cache=False,
            attend=attend,
            **selection,
        ).logits[0]
        return logits if selection else logits[packed.outputs]

    def _sample_layers(self) -> list[LayerSample]:
        """Find each layer's shapes by running one token, since configurations name them in too many ways."""
        samples: list[LayerSample] = []

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            samples.append(LayerSample(query[0], key[0], value[0], layer))
            return query.new_zeros(*query.shape[:2], value.shape[-1])

        self.decode(self.upload([Span(0, [0], 0, [0], 1)]), attend)
        if not samples:
            raise Unfit("it has no attention layer")
        return samples


@torch.inference_mode()
def export_pages(pools: Sequence[Tensor], pages: Sequence[int], layers: range) -> memoryview:
    """Copy pages out of `pools`, which are each layer's keys and then its values, with a row for each page."""
    slabs = _slabs(pools, layers)
    index = torch.tensor(pages, device=slabs[0].device)
    return torch.cat([slab.index_select(0, index) for slab in slabs], dim=1).cpu().numpy().ravel().data


@torch.inference_mode()
def import_pages(pools: Sequence[Tensor], pages: Sequence[int], layers: range, data: bytes) -> None:
    slabs = _slabs(pools, layers)
    index = torch.tensor(pages, device=slabs[0].device)
    rows = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(index.device).view(len(pages), -1)
    for slab, part in zip(slabs, rows.split([slab.shape[1] for slab in slabs], dim=1), strict=True):
        slab[index] = part


def _slabs(pools: Sequence[Tensor], layers: range) -> list[Tensor]:
    return [pool.flatten(1).view(torch.uint8) for pool in pools[2 * layers.start : 2 * layers.stop]]
