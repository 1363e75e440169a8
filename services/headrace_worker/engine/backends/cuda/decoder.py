"""The forward pass of any other decoder: transformers' own modules, around our attention."""

from itertools import count

from torch import Tensor

from headrace_worker.engine.backends.cuda.attention import Heads, PagedAttention
from headrace_worker.engine.backends.cuda.batch import Inputs
from headrace_worker.engine.backends.torch.attention import Layer
from headrace_worker.engine.backends.torch.runner import Packed, TorchRunner


class Decoder:
    name = "Triton attention"

    def __init__(self, portable: TorchRunner, context: int, most_tokens: int, takes_embeddings: bool) -> None:
        self.vocab_size = self.logit_columns = portable.vocab_size
        layers = [
            Heads(len(query), len(key), key.shape[1], value.shape[1], layer)
            for query, key, value, layer in portable.samples
        ]
        self.attention = PagedAttention(layers, context, portable.samples[0].key.dtype, portable.device)
        self.given = portable.samples[0].key.new_zeros(most_tokens * takes_embeddings, portable.hidden)
        self._portable = portable

    def forward(self, inputs: Inputs, logits: Tensor) -> None:
        layers = count()

        def attend(query: Tensor, key: Tensor, value: Tensor, _: Layer) -> Tensor:
            layer = next(layers)
            self.attention.store(layer, inputs, key, value)
            mixed = query.new_zeros(*query.shape[:2], value.shape[-1])  # so that no router meets NaN in the padding
            self.attention.attend(layer, inputs, query.contiguous(), mixed)
            return mixed

        given = self.given[: len(inputs.tokens)] if len(self.given) else None
        packed = Packed(inputs.tokens.long(), inputs.positions.long(), inputs.slots, inputs.outputs.long(), given)
        logits.copy_(self._portable.decode(packed, attend))
