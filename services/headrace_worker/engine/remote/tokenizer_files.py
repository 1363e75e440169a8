"""Reads a model's tokenizer from a folder or from Hugging Face, without its weights and without transformers."""

import json
from pathlib import Path

import huggingface_hub

from headrace.messages import Vocabulary
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.interface import LoadError, one_line

_TOKENIZER, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"


def read_tokenizer(name: str, revision: str | None) -> Tokenizer:
    try:
        folder = _folder(name, revision)
        config = json.loads((folder / _CONFIG).read_bytes()) if (folder / _CONFIG).is_file() else {}
        template = config.get("chat_template")
        if (folder / _TEMPLATE).is_file():
            template = (folder / _TEMPLATE).read_text("utf-8")
        elif isinstance(template, list):
            template = next((each["template"] for each in template if each["name"] == "default"), None)
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
        return Tokenizer(
            Vocabulary(
                tokenizer_json=(folder / _TOKENIZER).read_text("utf-8"),
                chat_template=template,
                special_tokens={key: it for key, it in named.items() if key.endswith("_token") and isinstance(it, str)},
            )
        )
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise LoadError(f"the tokenizer of {name} cannot be read ({one_line(error)})") from error


def _folder(name: str, revision: str | None) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    # The tokenizer comes last, so that having it means having everything.
    cached = huggingface_hub.try_to_load_from_cache(name, _TOKENIZER, revision=revision)
    if isinstance(cached, str):
        return Path(cached).parent
    folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[_CONFIG, _TEMPLATE]))
    return Path(huggingface_hub.hf_hub_download(name, _TOKENIZER, revision=folder.name)).parent
