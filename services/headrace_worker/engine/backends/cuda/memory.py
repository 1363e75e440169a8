"""Copies between the host and the device that wait for nothing. They keep their place among the queued kernels."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy of `array` that the device can read later. torch does not reuse its memory until then."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor.clone()


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return pinned(array, device).to(device, non_blocking=True)


class Download:
    """Tensors on their way to the host."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done = torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        if self._done:
            self._done.record(torch.cuda.current_stream(device))

    def wait(self) -> list[Tensor]:
        """Wait for these copies, but not for what was queued behind them."""
        if self._done:
            self._done.synchronize()
        return self._copies
