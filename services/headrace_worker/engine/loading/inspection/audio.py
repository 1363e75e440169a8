"""Finds out from a model's processor how it takes sound."""

from typing import Any

import numpy as np
from transformers import MODEL_FOR_MULTIMODAL_LM_MAPPING

from headrace.media import HEARING_RATE
from headrace.messages import AudioConfig
from headrace_worker.engine.interface import Unfit, one_line

_LONGEST = 30  # seconds; many processors drop the rest without a word


def hears(config: Any) -> bool:
    return type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and getattr(config, "audio_config", None) is not None


def audio_config_of(config: Any, processor: Any) -> AudioConfig:
    """Raises Unfit."""
    turn = {"role": "user", "content": [{"type": "audio", "audio": ""}, {"type": "text", "text": "?"}]}
    try:
        placeholder, token, tokenizer = str(processor.audio_token), int(config.audio_token_id), processor.tokenizer
        rendered = processor.apply_chat_template([turn])
        before, after = rendered.split(placeholder)
        prompts = [_tokens_for(processor, rendered, seconds) for seconds in range(1, _LONGEST + 1)]
    except Exception as error:
        raise Unfit(f"its processor or chat template takes no recording: {one_line(error)}") from error
    mark = tokenizer.convert_ids_to_tokens(token)
    text = tokenizer.backend_tokenizer.decode(prompts[0], skip_special_tokens=False)
    opening, _, closing = text.removeprefix(before).removesuffix(after).partition(mark)
    closing, counts = closing.rpartition(mark)[2], tuple(prompt.count(token) for prompt in prompts)
    ours = [tokenizer.encode(before + opening + mark * it + closing + after, add_special_tokens=False) for it in counts]
    if not all(counts) or ours != prompts:
        raise Unfit("its processor makes no plain run of tokens that stand for a recording's embeddings")
    return AudioConfig(placeholder=placeholder, opening=opening, mark=mark, closing=closing, token=token, tokens=counts)


def _tokens_for(processor: Any, text: str, seconds: int) -> list[int]:
    silence = np.zeros(seconds * HEARING_RATE, np.float32)
    made = processor(text=[text], audio=[silence], sampling_rate=HEARING_RATE, add_special_tokens=False)
    return [int(it) for it in made["input_ids"][0]]
