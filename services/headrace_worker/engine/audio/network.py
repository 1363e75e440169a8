"""Whisper's encoder and decoder, with the KV cache of a window of generations."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from headrace.media import HEARING_RATE

_Pair = tuple[Tensor, Tensor]  # a layer's keys and values, as [1, heads, positions, width]


@dataclass
class KVCache:
    """The keys and values that the decoder attends to for one stretch of sound: the encoder's, and its own."""

    cross: list[_Pair]
    decoded: dict[int, _Pair] = field(default_factory=dict)  # by layer
    length: int = 0


class Network:
    """Whisper's forward pass, on transformers' own modules. Linear layers take a whole window's tokens at once."""

    def __init__(self, model: Any, features: Any) -> None:
        self._model, self._features, self._decoder = model, features, model.model.decoder
        self._heads: int = model.config.decoder_attention_heads

    def encode(self, samples: bytes) -> KVCache:
        wave = np.frombuffer(samples, "<i2").astype(np.float32) / 32768
        spectrum = self._features(wave, sampling_rate=HEARING_RATE, return_tensors="pt").input_features
        hidden = self._model.model.encoder(spectrum.to(self._model.device, self._model.dtype)).last_hidden_state[0]
        attentions = (layer.encoder_attn for layer in self._decoder.layers)
        return KVCache([(self._split(it.k_proj(hidden)), self._split(it.v_proj(hidden))) for it in attentions])

    def step(self, caches: list[KVCache], tokens: list[list[int]]) -> Tensor:
        """Run the decoder, and return each row's next logits. Only a row's first step may have several tokens."""
        decoder, device = self._decoder, self._model.device
        sizes = [len(row) for row in tokens]
        positions = [cache.length + at for cache, size in zip(caches, sizes, strict=True) for at in range(size)]
        hidden = decoder.embed_tokens(torch.tensor([token for row in tokens for token in row], device=device))
        hidden = hidden + decoder.embed_positions.weight[positions]
        for number, layer in enumerate(decoder.layers):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            new = zip(caches, own.k_proj(normed).split(sizes), own.v_proj(normed).split(sizes), strict=True)
            decoded = [self._append(cache, number, keys, values) for cache, keys, values in new]
            hidden = hidden + self._attend(own, normed, sizes, decoded, causal=True)
            cross = [cache.cross[number] for cache in caches]
            normed = layer.encoder_attn_layer_norm(hidden)
            hidden = hidden + self._attend(layer.encoder_attn, normed, sizes, cross, causal=False)
            hidden = hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        for cache, size in zip(caches, sizes, strict=True):
            cache.length += size
        last = decoder.layer_norm(hidden[[end - 1 for end in accumulate(sizes)]])
        logits: Tensor = self._model.proj_out(last)
        return logits.float().cpu()

    def _append(self, cache: KVCache, layer: int, keys: Tensor, values: Tensor) -> _Pair:
        pair = self._split(keys), self._split(values)
        if old := cache.decoded.get(layer):
            pair = torch.cat([old[0], pair[0]], 2), torch.cat([old[1], pair[1]], 2)
        cache.decoded[layer] = pair
        return pair

    def _attend(self, attention: Any, normed: Tensor, sizes: list[int], pairs: list[_Pair], causal: bool) -> Tensor:
        rows = [
            scaled_dot_product_attention(self._split(queries), *pair, is_causal=causal and len(queries) > 1)
            for queries, pair in zip(attention.q_proj(normed).split(sizes), pairs, strict=True)
        ]
        out: Tensor = attention.out_proj(torch.cat(rows, 2)[0].transpose(0, 1).flatten(1))
        return out

    def _split(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), self._heads, -1).transpose(0, 1)[None].contiguous()
