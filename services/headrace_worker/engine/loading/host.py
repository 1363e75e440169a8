"""What this machine offers a worker: cores and memory, within its container's limits, and a device."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil


def groups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders of this process's control group and of its ancestors, whose limits all apply."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def read(file: Path) -> str:
    """Read a file, or return "" if it is absent, as on other systems and for the groups that a container hides."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in groups("cpu", root):
        quota, _, period = read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            # Rounded down: one throttled thread holds up all the others at each barrier.
            cores = min(cores, int(quota) // int(period))
    return max(cores, 1)


# The limit, the usage, and the line of memory.stat for the part of the usage that the kernel would drop first.
_NAMES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def total_memory(root: Path = Path("/")) -> int:
    limits = (read(group / limit_file) for group in groups("memory", root) for limit_file, _, _ in _NAMES)
    return min([int(psutil.virtual_memory().total), *(int(limit) for limit in limits if limit.isdigit())])


def free_memory(root: Path = Path("/")) -> int:
    free = int(psutil.virtual_memory().available)
    for group in groups("memory", root):
        stat = dict(line.split() for line in read(group / "memory.stat").splitlines())
        for limit_file, usage_file, droppable in _NAMES:
            limit, usage = read(group / limit_file), read(group / usage_file)
            if limit.isdigit() and usage.isdigit():
                free = min(free, int(limit) - int(usage) + int(stat.get(droppable, 0)))
    return max(free, 0)


_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL and ROCm
_ASK = "import torch; print(torch.cuda.device_count() * torch.cuda.is_available(), int(torch.mps.is_available()))"


def detect_device() -> str:
    """Find the best device."""
    gpus, has_mps = _accelerators()
    return "cuda" if gpus else "mps" if has_mps else "cpu"


def gpus_for(device: str) -> int:
    """Count the GPUs over which workers with this --device would spread."""
    return _accelerators()[0] if device in ("auto", "cuda") else 0


@cache
def _accelerators() -> tuple[int, bool]:
    """Count the GPUs, and tell whether there is MPS.

    A child process asks torch, and only if a driver is there, since importing torch is slow.
    """
    apple = sys.platform == "darwin" and platform.machine() == "arm64"
    if not apple and not any(Path(driver).exists() for driver in _DRIVERS):
        return 0, False
    child = subprocess.run([sys.executable, "-P", "-c", _ASK], capture_output=True, text=True)
    if child.returncode:  # torch is not installed
        return 0, False
    *_, gpus, has_mps = child.stdout.split()
    return int(gpus), has_mps == "1"
