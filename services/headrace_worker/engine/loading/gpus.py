"""Gives each of a machine's workers its own GPU, for as long as there are enough."""

import fcntl
import logging
import os
from collections.abc import Mapping
from pathlib import Path

log = logging.getLogger(__name__)


def claim_gpu(device: str, cache_dir: Path) -> str:
    """Resolve `cuda` to the GPU that has the fewest workers. `cuda:N` stays, and is counted against that GPU."""
    import torch

    usable = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    gpus = {f"cuda:{index}": str(torch.cuda.get_device_properties(index).uuid) for index in usable}
    wanted = {name: uuid for name, uuid in gpus.items() if device in ("cuda", name)}
    try:
        return least_used(wanted, cache_dir / "gpus") if wanted else device
    except OSError as error:
        log.warning("cannot tell which GPUs other workers use (%s); give each a --device cuda:N", error)
        return device


def least_used(gpus: Mapping[str, str], folder: Path) -> str:
    """Take the lowest free place on any of these GPUs, which are given as names and UUIDs, and return its name.

    A place is a locked file. The lock reaches across containers that share the folder, and ends with the process.
    """
    folder.mkdir(parents=True, exist_ok=True)
    place = 0
    while True:
        for name, uuid in gpus.items():
            file = os.open(folder / f"{uuid}.{place}", os.O_RDWR | os.O_CREAT)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(file)
            else:
                return name
        place += 1
