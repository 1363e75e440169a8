"""Reads an embedding or reranking model, and recognises the families that our own kernels run."""

from typing import Any

from msgspec.structs import replace

from headrace.messages import Vocabulary
from headrace_worker.engine.interface import Unfit
from headrace_worker.engine.loading.inspection.family import FAMILY, llama_shape
from headrace_worker.engine.loading.model_info import ModelInfo
from headrace_worker.engine.models.config import BertShape

_BERT_FAMILY = ("bert", "roberta", "xlm-roberta", "camembert")
_SKIP_POSITIONS = (*_BERT_FAMILY[1:], "mpnet", "longformer", "xlm-roberta-xl")  # they count on from the padding's id
_UNSTATED_LIMIT = 512
_NO_LIMIT = 1 << 30  # a tokenizer that states none has a larger number


def pooling_info(config: Any, tokenizer: Any, vocabulary: Vocabulary, own_code: bool) -> ModelInfo:
    """`own_code` says that the model's own modules would be used, which may differ from transformers'."""
    config, takes_types = config.get_text_config(), "token_type_ids" in tokenizer.model_input_names
    stated = tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else 0
    positions = getattr(config, "max_position_embeddings", 0) or stated or _UNSTATED_LIMIT
    decodes = config.model_type in FAMILY or any(it.endswith("ForCausalLM") for it in config.architectures or ())
    info = ModelInfo(
        vocabulary=replace(vocabulary, chat_template=None),
        vocab_size=config.vocab_size,
        eos_tokens=(),
        context=positions - (config.pad_token_id + 1 if config.model_type in _SKIP_POSITIONS else 0),
        shape=None,
        unsupported_reasons={},
        stated_limit=stated,
        takes_types=takes_types,
        causal=decodes and getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", 0),
    )
    try:
        if own_code:
            raise Unfit("it has code of its own")
        if info.causal:
            return replace(info, shape=replace(llama_shape(config), headless=True))
        return replace(info, encoder=bert_shape(config, takes_types))
    except Unfit as error:
        return replace(info, unsupported_reasons={"kernels": str(error)})


def bert_shape(config: Any, takes_types: bool) -> BertShape:
    if config.model_type not in _BERT_FAMILY:
        raise Unfit(f"{config.model_type} is neither of the BERT family nor a causal model of the Llama family")
    if config.hidden_act != "gelu":
        raise Unfit(f"its activation is {config.hidden_act}, not gelu")
    if getattr(config, "position_embedding_type", "absolute") != "absolute" or config.is_decoder:
        raise Unfit("it has relative positions, or is a decoder")
    if config.hidden_size % (2 * config.num_attention_heads):
        raise Unfit("its heads have an odd width")
    return BertShape(
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        layers=config.num_hidden_layers,
        norm_eps=config.layer_norm_eps,
        vocab_size=config.vocab_size,
        positions=config.max_position_embeddings,
        types=config.type_vocab_size,
        takes_types=takes_types and config.type_vocab_size > 1,
        padding=config.pad_token_id if config.model_type in _SKIP_POSITIONS else None,
    )
