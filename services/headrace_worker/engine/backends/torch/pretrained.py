"""Loads a checkpoint into transformers' own modules, and covers what differs between torch's devices."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.utils import logging as transformers_logging

from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.loading.checkpoint import Checkpoint
from headrace_worker.engine.media.embedder import Encoding
from headrace_worker.engine.sampling.draw import Floats


def load_decoder(
    checkpoint: Checkpoint, device_name: str, *, threads: int, trust_remote_code: bool, with_media: bool = False
) -> Any:
    device = _available(device_name)
    torch.set_num_threads(threads)
    try:
        kind = AutoModelForMultimodalLM if with_media else AutoModelForCausalLM
        decoder = load_weights(kind, checkpoint, device, local_files_only=True, trust_remote_code=trust_remote_code)
        if getattr(decoder.config, "attn_logit_softcapping", None):
            decoder.set_attn_implementation("eager")  # sdpa leaves the cap out
        return decoder.to(device).eval()
    except Exception as error:
        raise LoadError(f"cannot load {checkpoint.name}: {one_line(error)}") from error


def load_weights(kind: Any, checkpoint: Checkpoint, device: torch.device, **options: bool) -> Any:
    """Load a model of this class in the device's precision. Raises LoadError if any of its weights is missing."""
    transformers_logging.disable_progress_bar()
    model, report = kind.from_pretrained(
        checkpoint.folder, dtype=precision(device), use_safetensors=True, output_loading_info=True, **options
    )
    if report["missing_keys"]:  # transformers would fill them at random
        raise LoadError(f"its weights lack {min(report['missing_keys'])}")
    return model


def _available(name: str) -> torch.device:
    device = torch.device(name)
    count = torch.get_device_module(device).device_count()
    if (device.index or 0) >= count:
        raise LoadError(
            f"there is no device {name}: torch {torch.__version__} sees {count} of its kind; check --device"
        )
    return device


def decoder_of(whole: Any) -> Any:
    """Return the text decoder inside a model of the Idefics3 family, sharing its weights."""
    with torch.device("meta"):
        decoder: Any = AutoModelForCausalLM.from_config(whole.config.text_config)
    decoder.model, decoder.lm_head = whole.model.text_model, whole.lm_head
    decoder.config = decoder.model.config
    return decoder.eval()


class PortableTower:
    """The vision tower of such a model. It takes one tile at a time, so that no embedding depends on the batch."""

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


def precision(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32  # on most processors torch's 16-bit products are slower
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float16
    return torch.bfloat16


def free_device_memory(device_name: str) -> int:
    device = torch.device(device_name)
    release_memory(device)
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
