"""The Triton kernels. In each, the order of a token's sums is fixed, whatever else the step holds.

A kernel with the argument EARLY can be launched before the one ahead of it has ended, on Hopper and later. It reads
nothing but weights until it has called `wait_for_previous`.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def launch_options(device: torch.device) -> dict[str, Any]:
    """The keywords with which to launch a kernel that has the argument EARLY."""
    early = device.type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"EARLY": True, "launch_pdl": True} if early else {"EARLY": False}


@triton.jit
def wait_for_previous(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + left @ right. Float32 asks for IEEE products, since a GPU would otherwise round them to TF32."""
    if left.dtype == tl.float32:
        return tl.dot(left, right, total, input_precision="ieee")
    else:
        return tl.dot(left, right, total)


@triton.jit
def load_lanes(pointers: tl.tensor, lane: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load vectors of WIDTH numbers into a power of two of lanes. Only a width that is not one pays for a mask."""
    if WIDTH < 16 or WIDTH & (WIDTH - 1) != 0:
        return tl.load(pointers + lane, mask=lane < WIDTH, other=0.0)
    else:
        return tl.load(pointers + lane)
