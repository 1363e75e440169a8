"""Finds out from a model's processor how it takes pictures and sound."""

import copy
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING

from headrace.media import HEARING_RATE
from headrace.messages import AudioConfig, Tiling, VisionConfig
from headrace_worker.engine.interface import Unfit, one_line
from headrace_worker.engine.loading.model_info import InspectionRequest
from headrace_worker.engine.media.processor import load_processor
from headrace_worker.engine.models.config import VisionShape

_LONGEST_RECORDING = 30  # seconds; many processors silently drop the rest
_SQUARE = 448  # pixels, for a model whose tokens depend on a picture's size
_SIZES = ((_SQUARE, _SQUARE), (1500, 700), (60, 200))
# Put before a template that reads only lists of parts, since tasks give it text.
_TEXT_AS_PARTS = (
    "{% set given = namespace(turns=[]) %}{% for turn in messages %}{% set given.turns = given.turns + ["
    "dict(turn, content=[{'type': 'text', 'text': turn.content}]) if turn.content is string else turn"
    "] %}{% endfor %}{% set messages = given.turns %}"
)


def takes_pictures(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def processor_of(request: InspectionRequest) -> Any:
    """Load the model's processor. Raises Unfit if that fails."""
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise Unfit('pictures and sound need the "media" extra') from None
    try:
        return load_processor(request.folder, trust_remote_code=request.trust_remote_code)
    except Exception as error:
        raise Unfit(f"its processor does not load: {one_line(error)}") from error


def template_of(processor: Any) -> str:
    template = processor.chat_template
    template = template["default"] if isinstance(template, dict) else template
    try:
        takes_text = "a probe" in processor.apply_chat_template([{"role": "user", "content": "a probe"}], template)
    except Exception:
        takes_text = False
    return str(template if takes_text else _TEXT_AS_PARTS + template)


def vision_config_of(config: Any, processor: Any) -> VisionConfig:
    """Find the tokens that stand for a picture, by running the processor on blank ones. Raises Unfit."""
    from PIL import Image

    if not getattr(processor, "image_processor", None) or not getattr(processor, "chat_template", None):
        raise Unfit("it has no image processor with a chat template")
    tiled, images = config.model_type == "idefics3", processor.image_processor
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}
    rendered = processor.apply_chat_template([turn])
    names = (str(getattr(processor, name, None) or "") for name in ("image_token", "boi_token"))
    placeholder = next((name for name in names if name and name in rendered), None)
    token = getattr(config, "image_token_id", None)
    if placeholder is None or token is None:
        raise Unfit("its chat template has no token for a picture")

    def tokens_for(size: tuple[int, int]) -> list[int]:
        whole = {"do_image_splitting": False} if tiled else {}
        made = processor(text=[placeholder], images=[[Image.new("RGB", size)]], add_special_tokens=False, **whole)
        return [int(it) for it in made["input_ids"][0]]

    square, *others = map(tokens_for, _SIZES)
    whole, count = processor.tokenizer.backend_tokenizer.decode(square, skip_special_tokens=False), square.count(token)
    if not count or processor.tokenizer.encode(whole, add_special_tokens=False) != square:
        raise Unfit("its processor makes no tokens that stand for a picture's embeddings")
    side, tiling = 0 if all(other == square for other in others) else _SQUARE, None
    if tiled:
        side = images.max_image_size["longest_edge"]
        tiling = Tiling(
            longest=images.size["longest_edge"],
            splits=images.do_image_splitting,
            resample=int(images.resample),
            tile=f"{processor.fake_image_token}<row_{{row}}_col_{{column}}>{placeholder * count}",
        )
    return VisionConfig(placeholder=placeholder, whole=whole, token=token, tokens=count, side=side, tiling=tiling)


def decoder_config(config: Any) -> Any:
    """Return the configuration of the text decoder inside a model that tiles its pictures."""
    text = copy.deepcopy(config.text_config)
    text.tie_word_embeddings = config.tie_word_embeddings
    return text


def vision_shape(config: Any, processor: Any) -> VisionShape:
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

    vision, images = config.vision_config, processor.image_processor
    side, positions = vision.image_size // vision.patch_size, []
    # transformers finds each patch's position by rounding, which does not give every patch its own at every size.
    embeddings = Idefics3VisionEmbeddings(vision)
    embeddings.position_embedding.register_forward_pre_hook(lambda _, given: positions.extend(given[0][0].tolist()))
    embeddings(torch.zeros(1, 3, vision.image_size, vision.image_size), torch.ones(1, side, side, dtype=torch.bool))
    return VisionShape(
        hidden=vision.hidden_size,
        intermediate=vision.intermediate_size,
        heads=vision.num_attention_heads,
        layers=vision.num_hidden_layers,
        norm_eps=vision.layer_norm_eps,
        patch=vision.patch_size,
        side=side,
        merge=config.scale_factor,
        text_hidden=config.text_config.hidden_size,
        positions=tuple(positions),
        mean=tuple(level / images.rescale_factor for level in images.image_mean),
        spread=tuple(level / images.rescale_factor for level in images.image_std),
    )


def tower_unsupported_reason(config: Any, vision: VisionConfig) -> str | None:
    """Why the CPU kernels cannot run the tower of a model that tiles."""
    tower = config.vision_config
    if tower.hidden_act != "gelu_pytorch_tanh":
        return f"its vision tower's activation is {tower.hidden_act}"
    if tower.image_size != vision.side or tower.hidden_size // tower.num_attention_heads % 2:
        return "its vision tower has heads of an odd width, or another size than its tiles"
    return None


def takes_sound(config: Any) -> bool:
    return type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and getattr(config, "audio_config", None) is not None


def audio_config_of(config: Any, processor: Any) -> AudioConfig:
    """Find the tokens that stand for a recording, by running the processor on silence. Raises Unfit."""
    turn = {"role": "user", "content": [{"type": "audio", "audio": ""}, {"type": "text", "text": "?"}]}
    try:
        placeholder, token, tokenizer = str(processor.audio_token), int(config.audio_token_id), processor.tokenizer
        rendered = processor.apply_chat_template([turn])
        before, after = rendered.split(placeholder)
        prompts = [_tokens_for(processor, rendered, seconds) for seconds in range(1, _LONGEST_RECORDING + 1)]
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
