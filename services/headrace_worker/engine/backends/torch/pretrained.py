"""Loads a checkpoint into transformers' own modules, on a device."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.utils import logging as transformers_logging

from headrace_worker.engine.backends.torch.device import precision
from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.loading.checkpoint import Checkpoint


def load_decoder(
    checkpoint: Checkpoint, device_name: str, *, threads: int, trust_remote_code: bool, with_media: bool = False
) -> Any:
    device = _available(device_name)
    torch.set_num_threads(threads)
    transformers_logging.disable_progress_bar()
    try:
        loaded: Any = (AutoModelForMultimodalLM if with_media else AutoModelForCausalLM).from_pretrained(
            checkpoint.folder,
            dtype=precision(device),
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
        decoder, report = loaded
        if report["missing_keys"]:  # transformers would fill them at random
            raise LoadError(f"its weights lack {min(report['missing_keys'])}")
        if getattr(decoder.config, "attn_logit_softcapping", None):
            decoder.set_attn_implementation("eager")  # sdpa leaves the cap out
        return decoder.to(device).eval()
    except Exception as error:
        raise LoadError(f"cannot load {checkpoint.name}: {one_line(error)}") from error


def _available(name: str) -> torch.device:
    device = torch.device(name)
    count = torch.get_device_module(device).device_count()
    if (device.index or 0) >= count:
        raise LoadError(
            f"there is no device {name}: torch {torch.__version__} sees {count} of its kind; check --device"
        )
    return device
