"""Where a transformers model hands its attention to us."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface

from headrace_worker.engine.interface import Unfit

IMPLEMENTATION = "headrace"


class Layer(NamedTuple):
    """What one layer asks of attention."""

    scale: float
    window: int  # how many positions a token sees, itself included; 0 for all
    softcap: float  # 0 for none


# Takes the step's queries, keys and values, each [tokens, heads, width], and returns the same layout.
Attend = Callable[[Tensor, Tensor, Tensor, Layer], Tensor]


def _attention(
    module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        raise Unfit("its layers do not pass keywords on to attention")
    if attention_mask is not None:
        raise Unfit("it makes an attention mask of its own")
    if others.get("s_aux") is not None:
        raise Unfit("it has attention sinks")
    layer = Layer(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window or 0, softcap or 0.0)
    return attend(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), layer)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
