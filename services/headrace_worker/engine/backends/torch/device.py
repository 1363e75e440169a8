"""What differs between torch's devices."""

import torch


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
