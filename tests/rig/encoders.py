"""Tiny random embedding and reranking models, saved by sentence-transformers, which also says what they should give."""

import numpy as np
import tokenizers
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from headrace_worker.engine.interface import Passage
from rig.tiny import VOCAB_SIZE, tiny_tokenizer

SIZES = {
    "hidden_size": 72,  # neither it nor a head is a whole number of vectors
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "max_position_embeddings": 330,
    "vocab_size": VOCAB_SIZE,
    "pad_token_id": 0,
}


def tiny_encoder(folder, architecture="bert", *, scores=False, **config):
    """Save a model as transformers alone does."""
    settings = AutoConfig.for_model(architecture, **SIZES | {"num_labels": 1} | config)
    model = (AutoModelForSequenceClassification if scores else AutoModel).from_config(settings)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        noise = torch.randn(tensor.shape, generator=generator)
        is_gain = "norm" in name.lower() and name.endswith("weight")
        tensor.data = noise * tensor.shape[-1] ** -0.5 * 1.5 if tensor.ndim > 1 else is_gain + noise / 5
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.model_max_length = None, 320
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A <|im_end|>",
        pair="<|im_start|> $A <|im_end|> $B:1 <|im_end|>:1",
        special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)],
    )
    if architecture in ("bert", "electra"):
        tokenizer.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    return folder


def tiny_embedder(folder, architecture="bert", pooling="mean", *modules, prompts=None, **config):
    """Save a model with this pooling, and these modules after it."""
    transformer = Transformer(str(tiny_encoder(folder / "bare", architecture, **config)))
    pooler = Pooling(transformer.get_embedding_dimension(), pooling)
    SentenceTransformer(modules=[transformer, pooler, *modules], prompts=prompts).save(
        str(folder), create_model_card=False
    )
    return folder


def passages_of(engine, inputs):
    """Tokenize texts or pairs, cut to the model's limit."""
    backend = tokenizers.Tokenizer.from_str(engine.tokenizer.vocabulary.tokenizer_json)
    backend.enable_truncation(engine.card.context)
    return [Passage(it.ids, sum(it.type_ids)) for it in backend.encode_batch(inputs)]


async def vectors_of(engine, inputs):
    return np.frombuffer(await engine.pool(passages_of(engine, inputs)), "<f4").reshape(len(inputs), -1)


def cosines(ours, theirs):
    return (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
