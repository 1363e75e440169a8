"""Any other encoder, on transformers' own modules."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import (
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTextEncoding,
)

from headrace_worker.engine.backends.torch.pretrained import load_weights
from headrace_worker.engine.interface import Passage
from headrace_worker.engine.loading.checkpoint import Checkpoint
from headrace_worker.engine.sampling.draw import Floats


class TorchEncoder:
    """Takes one passage at a time, so that no vector depends on the batch. A reranker's only state is its logit."""

    name = "transformers' modules"
    step_tokens = 1

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, *, scores: bool, takes_types: bool, trust_remote_code: bool
    ) -> None:
        options = {"local_files_only": True, "trust_remote_code": trust_remote_code}
        config = AutoConfig.from_pretrained(checkpoint.folder, **options)
        kind: Any = AutoModelForSequenceClassification if scores else AutoModel
        if not scores and type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING and not hasattr(config, "auto_map"):
            kind = AutoModelForTextEncoding  # of T5, it is the encoder alone
        unused = () if scores else ("pooler.",)
        self._model = load_weights(kind, checkpoint, device, unused, **options).to(device).eval()
        self._scores, self._takes_types, self._done = scores, takes_types, 0
        for module in self._model.modules():
            module.register_forward_hook(self._count)

    @torch.inference_mode()
    def states(self, passages: Sequence[Passage]) -> list[Floats]:
        return [self._run(passage).float().cpu().numpy() for passage in passages]

    def progress(self) -> int:
        return self._done

    def _run(self, passage: Passage) -> Any:
        tokens = torch.tensor(passage.tokens, dtype=torch.long, device=self._model.device)[None]
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self._takes_types:
            inputs["token_type_ids"] = (inputs["attention_mask"].cumsum(1) > tokens.shape[1] - passage.second).long()
        output = self._model(**inputs)
        return output.logits if self._scores else output.last_hidden_state[0]

    def _count(self, *_: object) -> None:
        self._done += 1
