"""Pictures and videos for tests, and tiny random models that see."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

# Like many vision models' templates, it reads only lists of parts.
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def saved(picture: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def plain(colour: Any, size: tuple[int, int] = (64, 48)) -> bytes:
    return saved(Image.new("RGB", size, colour))


def noise(seed: int, size: tuple[int, int] = (64, 48)) -> bytes:
    coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8))
    return saved(coarse.resize(size))


def film(
    greys: Sequence[int | None], rate: int = 10, format: str = "mp4", codec: str = "libx264", **container_options: str
) -> bytes:
    """One frame of each grey. For a None, the frame before stays on screen."""
    with av.open(file := io.BytesIO(), "w", format, container_options=container_options) as container:
        stream = container.add_stream(codec, rate, {"g": "12", "sc_threshold": "0", "crf": "10"})
        stream.width, stream.height, stream.pix_fmt = 64, 48, "yuv420p"
        for at, grey in enumerate(greys):
            if grey is not None:
                frame = av.VideoFrame.from_image(Image.new("RGB", (64, 48), (grey,) * 3))
                frame.pts = at
                container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def tiny_seeing_model(folder: Path, architecture: str) -> Path:
    """An idefics3 whose sizes fill no vector, page or chunk evenly, or a llava."""
    import torch
    import transformers

    from headrace_worker.engine.loading.inspection.parity_check import randomise
    from rig.tiny import tiny_decoder, tiny_tokenizer

    tokenizer = tiny_tokenizer()
    marks = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    tokenizer.add_tokens(marks + [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)], True)
    text = tiny_decoder(vocab_size=len(tokenizer)).config.to_dict()
    common = {"text_config": text, "image_token_id": tokenizer.convert_tokens_to_ids("<image>")}
    tower = {"hidden_size": 40, "intermediate_size": 72, "num_attention_heads": 2, "num_hidden_layers": 2}
    if architecture == "idefics3":
        tower |= {"image_size": 43, "patch_size": 3}
        config = transformers.Idefics3Config(vision_config=tower, scale_factor=2, pad_token_id=0, **common)
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 86}, max_image_size={"longest_edge": 43})
        processor = transformers.Idefics3Processor(images, tokenizer, 49, _TEMPLATE)
    else:
        tower |= {"image_size": 24, "patch_size": 8, "model_type": "clip_vision_model"}
        config = transformers.LlavaConfig(vision_config=tower, **common)
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size={"height": 24, "width": 24})
        processor = transformers.LlavaProcessor(
            images, tokenizer, 8, "default", chat_template=_TEMPLATE, num_additional_image_tokens=1
        )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def tiny_qwen_vl(folder: Path, architecture: str) -> Path:
    """A Qwen that sees. Its processor's files are written by hand, since making one needs torchvision."""
    import torch
    import transformers

    from headrace_worker.engine.loading.inspection.parity_check import randomise
    from rig.tiny import tiny_tokenizer

    tokenizer = tiny_tokenizer()
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer.add_tokens([f"<|{it}|>" for it in marks.values()], True)
    tokenizer.chat_template = _TEMPLATE.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{it}|>") for name, it in marks.items()}
    text = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": len(tokenizer) + 9}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    tower = {"depth": 2, "hidden_size": 64, "num_heads": 2, "patch_size": 14}
    tower |= {
        "qwen2_vl": {"embed_dim": 32},
        "qwen2_5_vl": {"out_hidden_size": 64, "intermediate_size": 48, "fullatt_block_indexes": [1]},
        "qwen3_vl": {"out_hidden_size": 64, "intermediate_size": 48, "deepstack_visual_indexes": [0]},
    }[architecture]
    config = transformers.AutoConfig.for_model(architecture, text_config=text, vision_config=tower, **ids)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    images = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 56 * 56, "max_pixels": 112 * 112}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder
