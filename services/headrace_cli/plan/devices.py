"""Reads a device as the command line gives it: a GPU's name or a measured file, then any figures to change."""

from pathlib import Path
from typing import TypeVar

import msgspec

from headrace.tables.errors import InputError
from headrace_planner.datasheets import GPUS, SHAPES, Shape, derive
from headrace_planner.device import Device

T = TypeVar("T")

DEFAULT_MODEL = "Qwen/Qwen3-8B"
FIGURES = ("price", "watts", "link", "places", "step_tokens", "pages")


def read_device(text: str, model: str | None) -> Device:
    name, *changes = (part.strip() for part in text.split(","))
    if name.lower() in GPUS:
        device = derive(name.lower(), model or DEFAULT_MODEL, _shape(model or DEFAULT_MODEL))
    elif Path(name).is_file():
        device = _decoded(Path(name), Device, "a file from `headrace measure`")
        if model and model != device.model:
            raise InputError(f"{name} was measured with {device.model}, and --model is {model}; measure it again")
    else:
        raise InputError(f"the device {name!r} is neither one of {', '.join(GPUS)} nor a file from `headrace measure`")
    fields = msgspec.to_builtins(device)
    for change in changes:
        figure, equals, value = (part.strip() for part in change.partition("="))
        if not equals or figure.replace("-", "_") not in FIGURES:
            raise InputError(f"{change!r} in {text!r} must be FIGURE=NUMBER, with one of {', '.join(FIGURES)}")
        fields[figure.replace("-", "_")] = value
    try:
        return msgspec.convert(fields, Device, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the device {text!r} has a bad figure: {error}") from error


def _shape(model: str) -> Shape:
    if model in SHAPES:
        return SHAPES[model]
    path = Path(model) / "config.json" if Path(model).is_dir() else Path(model)
    if not path.is_file():
        raise InputError(f"--model is {model!r}; give {', '.join(SHAPES)}, or the path of a model's config.json")
    return _decoded(path, Shape, "the config.json of a dense decoder")


def _decoded(path: Path, kind: type[T], expected: str) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is not {expected}: {error}") from error
