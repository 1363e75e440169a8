"""Loads the processor that prepares a model's pictures and sound."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import AutoProcessor, ProcessorMixin
from transformers.utils.import_utils import is_torchvision_available


def load_processor(folder: Path | str, *, trust_remote_code: bool) -> Any:
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "local_files_only": True}
    try:
        return AutoProcessor.from_pretrained(folder, **options)
    except Exception:  # each processor fails in a way of its own
        if is_torchvision_available():
            raise
    # Processors such as Qwen's need torchvision only for videos, which reach a model here as pictures. Requiring it
    # would tie an install to one build of torch, and change which image processor every other model gets.
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        return AutoProcessor.from_pretrained(folder, video_processor={}, **options)
