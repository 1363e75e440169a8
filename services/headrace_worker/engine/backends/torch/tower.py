"""Splits a transformers model of the Idefics3 family into a decoder and a vision tower."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from headrace_worker.engine.media.embedder import Encoding
from headrace_worker.engine.sampling.draw import Floats


def decoder_of(whole: Any) -> Any:
    with torch.device("meta"):
        decoder: Any = AutoModelForCausalLM.from_config(whole.config.text_config)
    decoder.model, decoder.lm_head = whole.model.text_model, whole.lm_head
    decoder.config = decoder.model.config
    return decoder.eval()


class PortableTower:
    """One tile at a time, so that no embedding depends on the batch."""

    def __init__(self, whole: Any) -> None:
        self._tower, self._connector = whole.model.vision_model, whole.model.connector

    @torch.inference_mode()
    def __call__(self, pixels: Floats) -> Encoding:
        tower = self._tower
        side = pixels.shape[-1] // tower.config.patch_size
        mask = torch.ones(1, side, side, dtype=torch.bool, device=tower.device)
        hidden = tower.embeddings(torch.from_numpy(pixels)[None].to(tower.device, tower.dtype), mask)
        for layer in tower.encoder.layers:
            yield
            hidden = layer(hidden, None)
        rows: Floats = self._connector(tower.post_layernorm(hidden))[0].float().cpu().numpy()
        return rows
