"""The encoder of pictures: tiles, through a model's vision tower."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from headrace.media.pictures import decode_picture
from headrace.media.tiles import cut
from headrace.messages import VisionConfig
from headrace_worker.engine.interface import Attachment
from headrace_worker.engine.media.embedder import Encoding
from headrace_worker.engine.models.config import VisionShape
from headrace_worker.engine.sampling.draw import Floats


class VisionEncoder:
    def __init__(self, vision: VisionConfig, shape: VisionShape, tower: Callable[[Floats], Encoding]) -> None:
        """`tower` takes one tile's pixels, by channel, row and column."""
        self._vision = vision
        self._tower = tower
        self._mean, self._spread = (np.array(it, np.float32)[:, None, None] for it in (shape.mean, shape.spread))

    def parts(self, attachment: Attachment) -> list[Any]:
        return tiles_of(self._vision, attachment)

    def encode(self, part: Any) -> Encoding:
        return self._tower((np.asarray(part).transpose(2, 0, 1) - self._mean) / self._spread)


def tiles_of(vision: VisionConfig, attachment: Attachment) -> list[Image.Image]:
    rows, columns = attachment.media.options["grid"]
    return cut(vision, decode_picture(attachment.data), (rows, columns))
