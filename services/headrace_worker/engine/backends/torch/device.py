"""What differs between torch's devices."""

import torch

from headrace_worker.engine.interface import LoadError

_OVERFLOW_FLOAT16 = ("gemma", "glm4")  # their activations pass 65,504


def open_device(name: str, threads: int) -> torch.device:
    """Raises LoadError if torch cannot use this device."""
    torch.set_num_threads(threads)
    device = torch.device(name)
    kind = torch.get_device_module(device)
    count = kind.device_count() if kind.is_available() else 0
    if (device.index or 0) >= count:
        advice = "check --device"
        if device.type == "cuda" and torch.version.cuda and not count:
            advice += f", and that the driver is new enough for CUDA {torch.version.cuda} (13 needs 580, and 12 525)"
        raise LoadError(f"there is no device {name}: torch {torch.__version__} sees {count} of its kind; {advice}")
    return device


def precision(device: torch.device, model_type: str = "") -> torch.dtype:
    if device.type == "cpu":
        return torch.float32  # on most processors torch's 16-bit products are slower
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float32 if model_type.startswith(_OVERFLOW_FLOAT16) else torch.float16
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
