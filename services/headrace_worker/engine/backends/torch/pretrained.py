"""Loads a checkpoint into transformers' own modules."""

import json
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.utils import logging as transformers_logging

from headrace_worker.engine.backends.torch.device import precision
from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.loading.checkpoint import Checkpoint
from headrace_worker.engine.media.embedder import Encoding
from headrace_worker.engine.models.weights import ALL
from headrace_worker.engine.sampling.draw import Floats


def load_decoder(checkpoint: Checkpoint, device: torch.device, *, trust_remote_code: bool, with_media: bool) -> Any:
    try:
        kind = AutoModelForMultimodalLM if with_media else AutoModelForCausalLM
        decoder = load_weights(kind, checkpoint, device, local_files_only=True, trust_remote_code=trust_remote_code)
        if getattr(decoder.config, "attn_logit_softcapping", None):
            decoder.set_attn_implementation("eager")  # sdpa leaves the cap out
        return decoder.to(device).eval()
    except Exception as error:
        raise LoadError(f"cannot load {checkpoint.name}: {one_line(error)}") from error


def load_weights(
    kind: Any, checkpoint: Checkpoint, device: torch.device, unused: tuple[str, ...] = (), **options: bool
) -> Any:
    """Load a model of this class in the device's precision. Raises LoadError if a weight is missing or left out."""
    transformers_logging.disable_progress_bar()
    dtype = precision(device, json.loads((checkpoint.folder / "config.json").read_bytes()).get("model_type", ""))
    if checkpoint.converted:
        model, report = _from_tensors(kind, checkpoint, dtype, options.get("trust_remote_code", False))
    else:
        model, report = kind.from_pretrained(
            checkpoint.folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := [key for key in report["missing_keys"] if not key.startswith(unused)]:
        raise LoadError(f"its weights lack {min(missing)}")  # transformers would fill them at random
    # Checkpoints may hold harmless extras, but one beside a layer's weights, such as a scale, changes what those mean.
    layers = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    for key in sorted(report["unexpected_keys"]):
        layer, _, part = key.rpartition(".")
        if layer in layers and part != "bias":
            raise LoadError(f"its tensor {key} is not understood, so its weights may be quantized in an unknown way")
    return model


def _from_tensors(kind: Any, checkpoint: Checkpoint, dtype: torch.dtype, trusted: bool) -> Any:
    """Load a model whose weights we decode. They are narrowed one by one, so no float32 copy of all is held."""
    config = AutoConfig.from_pretrained(checkpoint.folder, local_files_only=True, trust_remote_code=trusted)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if hasattr(kind, "from_config"):  # an Auto class, which takes no tensors
        with torch.device("meta"):
            kind = type(kind.from_config(config, trust_remote_code=trusted))
    state = {}
    for name, weight in checkpoint.tensors().named.items():
        values = np.array(weight.read(ALL)).reshape(weight.shape)
        tensor = torch.from_numpy(values)
        tensor = tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor
        state[name] = tensor.to(dtype) if tensor.dim() > 1 and tensor.is_floating_point() else tensor
    return kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype, output_loading_info=True)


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


def load_tower(checkpoint: Checkpoint, device: torch.device) -> PortableTower:
    """Load such a model's tower, and leave its text decoder off the device."""
    whole = load_weights(AutoModelForMultimodalLM, checkpoint, device, local_files_only=True).eval()
    whole.model.vision_model.to(device)
    whole.model.connector.to(device)
    return PortableTower(whole)
