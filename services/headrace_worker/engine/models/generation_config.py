"""Reads a checkpoint's generation_config.json, without transformers."""

import json
from pathlib import Path
from typing import Any

from headrace_worker.engine.interface import LoadError, one_line

GENERATION_CONFIG = "generation_config.json"
# The values that a request could give.
_SAMPLING_RANGES = {
    "temperature": (0, 2),
    "top_p": (1e-9, 1),
    "top_k": (0, 2**31 - 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 10),
}


def generation_config(folder: Path) -> dict[str, Any]:
    file = folder / GENERATION_CONFIG
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise LoadError(f"{file} is damaged: {one_line(error)}") from error


def sampling_defaults(folder: Path) -> dict[str, int | float]:
    """The sampling settings that the checkpoint's authors recommend, less any that are out of range."""
    given = generation_config(folder)
    return {
        name: int(value) if name == "top_k" else float(value)
        for name, (least, most) in _SAMPLING_RANGES.items()
        if name in given and type(value := given[name]) in (int, float) and least <= value <= most
    }
