"""Reads a model's tokenizer and configuration as transformers understands them."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, TokenizersBackend
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from headrace.messages import Vocabulary
from headrace_worker.engine.interface import LoadError, Unfit, one_line
from headrace_worker.engine.loading.checkpoint import EXACT_TOKENIZER, quantization_in
from headrace_worker.engine.loading.inspection import media
from headrace_worker.engine.loading.inspection.encoders import pooling_info
from headrace_worker.engine.loading.inspection.family import llama_shape
from headrace_worker.engine.loading.inspection.parity_check import unsupported_reasons
from headrace_worker.engine.loading.model_info import NO_AUDIO_ENCODER, NO_TOWER, InspectionRequest, ModelInfo
from headrace_worker.engine.models.generation_config import generation_config, sampling_defaults
from headrace_worker.engine.models.quantized.settings import layouts_of

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")
_UNSTATED_CONTEXT = 2048
_SAMPLE = "it is the one"


def inspect_model(request: InspectionRequest) -> ModelInfo:
    config = _config(request)
    if request.pools:
        tokenizer, own_code = _tokenizer(request), request.trust_remote_code and hasattr(config, "auto_map")
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
        return pooling_info(config, tokenizer, _vocabulary(tokenizer), own_code)
    text = config.get_text_config(decoder=True)
    tokenizer, alone = _tokenizer(request), _decodes_alone(config)
    vocabulary, vision, tower, vision_off_reason = _vocabulary(tokenizer), None, None, ""
    if media.takes_pictures(config):
        try:
            processor = media.processor_of(request)
            vision = media.vision_config_of(config, processor)
            vocabulary = replace(vocabulary, chat_template=media.template_of(processor))
            tower = media.vision_shape(config, processor) if vision.tiling else None
        except Unfit as error:
            if not alone:
                raise LoadError(f"it is a vision model, and {error}") from error
            vision_off_reason = str(error)
    audio_config, audio_off_reason = None, ""
    if media.takes_sound(config):
        try:
            processor = media.processor_of(request)
            audio_config = media.audio_config_of(config, processor)
            vocabulary = replace(vocabulary, chat_template=media.template_of(processor))
        except Unfit as error:
            if not (alone or vision):
                raise LoadError(f"it is an audio model, and {error}") from error
            audio_off_reason = str(error)
    decoder = media.decoder_config(config) if tower else config
    try:
        shape = llama_shape(decoder)
    except Unfit:
        shape = None
    lack = NO_TOWER if vision else NO_AUDIO_ENCODER
    reasons = unsupported_reasons(decoder, request) if alone or tower else dict.fromkeys(request.passes, lack)
    if vision and tower and "kernels" in request.passes and (why := media.tower_unsupported_reason(config, vision)):
        reasons["kernels"] = why
    return ModelInfo(
        vocabulary=vocabulary,
        vocab_size=text.vocab_size,
        eos_tokens=_eos_tokens(Path(request.folder), text, tokenizer),
        sampling_defaults=sampling_defaults(Path(request.folder)),
        context=next((size for name in _CONTEXT_NAMES if (size := getattr(text, name, 0))), _UNSTATED_CONTEXT),
        shape=shape,
        unsupported_reasons=reasons,
        vision=vision,
        tower=tower,
        vision_off_reason=vision_off_reason,
        audio=audio_config,
        audio_off_reason=audio_off_reason,
    )


def _config(request: InspectionRequest) -> Any:
    try:
        config = request.load(AutoConfig)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise LoadError("it comes with Python code of its own; pass --trust-remote-code to run that") from error
        raise
    decodes = _decodes_alone(config) or media.takes_pictures(config) or media.takes_sound(config)
    if not request.pools and (not decodes or getattr(config, "is_encoder_decoder", False)):
        raise LoadError(f"a {config.model_type} model is not a decoder-only language model")
    _check_quantization(config, Path(request.folder))
    return config


def _check_quantization(config: Any, folder: Path) -> None:
    """Take out of `config` a quantization that we decode, and refuse one that transformers could not load here."""
    settings = quantization_in(folder)
    if not settings or layouts_of(settings):
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        return
    # Given a method that it does not know, transformers only warns, and loads the weights without their scales.
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else "an unnamed method")
    if method not in ("bitsandbytes", *AUTO_QUANTIZER_MAPPING):
        raise LoadError(f"its weights are quantized by {method}, which cannot be read; use a 16-bit checkpoint")
    try:
        AutoHfQuantizer.from_config(dict(settings), pre_quantized=True).validate_environment(device_map=None)
    except Exception as error:
        raise LoadError(f"its weights are quantized by {method}, which cannot load here: {one_line(error)}") from error


def _decodes_alone(config: Any) -> bool:
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})


def _tokenizer(request: InspectionRequest) -> Any:
    advice = "it has no tokenizer that the tokenizers library can read; add a tokenizer.json"
    try:
        # For some model types AutoTokenizer overrules the class, and with it how a text is split into words.
        tokenizer = request.load(TokenizersBackend if Path(request.folder, EXACT_TOKENIZER).exists() else AutoTokenizer)
    except ValueError as error:
        if Path(request.folder, "tokenizer.json").is_file():
            raise
        raise LoadError(advice) from error
    # Without tokenizer files, transformers may make one that has only the special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError(advice)
    backend = tokenizer.backend_tokenizer
    back = backend.decode(backend.encode(_SAMPLE, add_special_tokens=False).ids, skip_special_tokens=False)
    if len(back.split()) < len(_SAMPLE.split()):
        raise LoadError(f"its tokenizer turns {_SAMPLE!r} into {back!r}; check tokenizer_class in its configuration")
    return tokenizer


def _vocabulary(tokenizer: Any) -> Vocabulary:
    template = tokenizer.chat_template
    return Vocabulary(
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    )


def _eos_tokens(folder: Path, config: Any, tokenizer: Any) -> tuple[int, ...]:
    """Collect the tokens that end a turn, which chat models name in any of three places."""
    named = (
        generation_config(folder).get("eos_token_id"),
        getattr(config, "eos_token_id", None),
        tokenizer.eos_token_id,
    )
    tokens = [token for ids in named for token in (ids if isinstance(ids, list) else [ids]) if token is not None]
    return tuple(dict.fromkeys(token for token in tokens if 0 <= token < config.vocab_size))
