"""Finds the tensors of the BERT family, whose names differ with the class and the year that saved them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.models.config import BertShape
from headrace_worker.engine.models.weights import WeightFiles


class BertLayer(NamedTuple):
    """The names of a layer's parts."""

    qkv: list[str]
    out: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


def plain_names(files: WeightFiles) -> WeightFiles:
    """Rename the tensors as a bare BertModel has them today."""

    def plain(name: str) -> str:
        name = name.removeprefix("bert.").removeprefix("roberta.")
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    return WeightFiles({plain(name): tensor for name, tensor in files.named.items()})


def layers_of(shape: BertShape) -> list[BertLayer]:
    return [
        BertLayer(
            [f"{name}.attention.self.{part}" for part in ("query", "key", "value")],
            *(f"{name}.attention.output.dense", f"{name}.attention.output.LayerNorm"),
            *(f"{name}.intermediate.dense", f"{name}.output.dense", f"{name}.output.LayerNorm"),
        )
        for name in (f"encoder.layer.{index}" for index in range(shape.layers))
    ]


def embedding_tables(shape: BertShape, files: WeightFiles) -> list[NDArray[np.float32]]:
    """Read the tables for tokens, positions and token types."""
    rows = {"word": shape.vocab_size, "position": shape.positions, "token_type": shape.types}
    return [files.floats(f"embeddings.{name}_embeddings.weight", size, shape.hidden) for name, size in rows.items()]
