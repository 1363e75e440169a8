"""The small models that embed and rerank, texts for them, and their checkpoints in llama.cpp's format."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_WORDS = "the a mill wheel river stone grain flour turns grinds old slow water over under miller gate, weir."


def short_texts(count: int, words: int = 8) -> Iterator[str]:
    """No two are alike."""
    draw, choices = random.Random(0), _WORDS.split()
    return (" ".join([*draw.choices(choices, k=words), str(number)]) for number in range(count))


def write_bert_gguf(name: str, path: Path) -> None:
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config, tokenizer = (
        json.loads(Path(hf_hub_download(name, f"{it}.json")).read_bytes()) for it in ("config", "tokenizer")
    )
    writer, layers = gguf.GGUFWriter(path, "bert"), config["num_hidden_layers"]
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK if name == RERANKER else gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(2)
    pieces = sorted(vocabulary := tokenizer["model"]["vocab"], key=vocabulary.get)
    special = {it["content"] for it in tokenizer["added_tokens"]}
    # llama.cpp marks a word's start, where WordPiece marks its continuation.
    writer.add_token_list([it if it in special else it[2:] if it.startswith("##") else f"\u2581{it}" for it in pieces])
    writer.add_token_types([gguf.TokenType.CONTROL if it in special else gguf.TokenType.NORMAL for it in pieces])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, layers)
    head = {"pooler.dense": "cls", "classifier": "cls.output"} if name == RERANKER else {"pooler.dense": None}
    for key, tensor in load_file(hf_hub_download(name, "model.safetensors")).items():
        layer, _, part = key.removeprefix("bert.").rpartition(".")
        if part != "position_ids" and (known := head.get(layer, names.get_name(layer))):
            writer.add_tensor(f"{known}.{part}", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
