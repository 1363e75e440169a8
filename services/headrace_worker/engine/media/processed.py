"""Pictures and sound for the windowed engine, as the model's own processor prepares them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoProcessor

from headrace.media import HEARING_RATE
from headrace.messages import Card
from headrace_worker.engine.interface import Attachment
from headrace_worker.engine.media.vision import tiles_of


class Processed:
    def __init__(self, folder: Path, card: Card, *, trust_remote_code: bool) -> None:
        self._vision, self._audio_config = card.vision, card.audio
        self._processor: Any = AutoProcessor.from_pretrained(
            folder, trust_remote_code=trust_remote_code, local_files_only=True
        )

    def __call__(self, rows: Sequence[Sequence[Attachment]], tokens: Tensor) -> dict[str, Any]:
        """What `generate` needs beside the tokens, given each row's files. A row with sound comes alone."""
        vision, texts = self._vision, [""] * len(rows)
        given: dict[str, Any] = {}
        pictures = [[it for it in row if it.media.kind == "image"] for row in rows]
        if vision and any(pictures):
            given["images"] = [[tile for it in row for tile in tiles_of(vision, it)] for row in pictures]
            given |= {"do_resize": False, "do_image_splitting": False} if vision.tiling else {}
            texts = [vision.placeholder * len(row) for row in given["images"]]
        sounds = [np.frombuffer(it.data, "<i2") / np.float32(32768) for it in rows[0] if it.media.kind == "audio"]
        if self._audio_config and sounds:
            given |= {"audio": sounds, "sampling_rate": HEARING_RATE}
            texts[0] += self._audio_config.placeholder * len(sounds)
        inputs = self._processor(text=texts, padding=True, return_tensors="pt", **given)
        # Some models want their pictures' tokens marked, and ours differ from those of the text just made up.
        marks = (tokens == (vision.token if vision else -1)).long()
        return {
            name: marks if name.endswith("token_type_ids") else value
            for name, value in inputs.to(tokens.device).items()
            if name not in ("input_ids", "attention_mask")
        }
