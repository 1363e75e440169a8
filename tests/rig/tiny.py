"""Tiny random models, saved as real checkpoints are."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from headrace_worker.engine.loading.inspection.parity_check import randomise

SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS = 2
VOCAB_SIZE = len(SPECIAL) + 256

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
# Triton's interpreter takes its time for each layer and each head that has a key.
SMALLEST = {"num_hidden_layers": 1, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


def tiny_model(folder: Path, architecture: str = "llama", *, seed: int = 0, **config: Any) -> Path:
    """Save a model of this transformers `model_type` in `folder`, in bfloat16. Its tokens are single bytes."""
    model = tiny_decoder(architecture, seed=seed, **config)
    model.to(torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def tiny_decoder(architecture: str = "llama", *, seed: int = 0, **config: Any) -> Any:
    """The same model in memory, in float32 and with transformers' plainest attention."""
    settings = AutoConfig.for_model(architecture, **_SIZES | config)
    model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32, attn_implementation="eager").eval()
    randomise(model, seed)
    return model


def tiny_tokenizer() -> Any:
    pieces = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    pad, bos, eos = SPECIAL
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=_TEMPLATE
    )
