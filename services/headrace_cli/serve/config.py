"""Reads the TOML file of --config. Its keys are flags: those at the top hold for all, and each model has a table."""

import os
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from pydantic.fields import FieldInfo

from headrace.settings.common import (
    AggregatorSettings,
    ControllerSettings,
    ServeSettings,
    model_name,
)
from headrace.settings.gateway import GatewaySettings
from headrace.settings.worker import WorkerSettings
from headrace_cli.arguments import flag, nearest, variable, variables
from headrace_cli.failure import Exit, Failure

KINDS = (ServeSettings, GatewaySettings, WorkerSettings, AggregatorSettings, ControllerSettings)
PER_PROCESS = ("health_port", "health_host", "transfer_port")  # several children cannot share one port
MAX_BYTES, MAX_MODELS = 1 << 20, 64

_FIELDS = {name: field for kind in KINDS for name, field in kind.model_fields.items()}
_KEYS = _FIELDS.keys() - {"config", *PER_PROCESS}
# A worker's own settings, less those that make other workers, or on which all workers must agree.
_MODEL_KEYS = {"workers", *WorkerSettings.__annotations__} & _KEYS
_OTHER_MODELS = {name for name in _MODEL_KEYS if name.endswith("_model")} - {"draft_model", "upstream_model"}
_MODEL_KEYS -= {"name", "tenant_weights", "tenant_rates", *_OTHER_MODELS}
_NAMES = ("model", "served_model_name")
_NAME_OR_PATH = {"model", "draft_model", "upstream_tokenizer", *_OTHER_MODELS} - {"voice_model"}  # which is a list


def apply_config() -> list[dict[str, str]]:
    """Set the variables of the file's top keys, where no flag or variable has, and return each model's own settings.

    With no file, or no [[models]] in it, the list is empty.
    """
    if not (given := os.environ.get(variable("config"))):
        return []
    file = Path(os.path.expanduser(given))
    document = _read(file)
    tables = document.pop("models", [])
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise _bad(file, "models must be tables; begin each with [[models]]")
    if len(tables) > MAX_MODELS:
        raise _bad(file, f"it has {len(tables)} models, and the limit is {MAX_MODELS}")
    if os.environ.get(variable("model")):  # or that model would get the name of the file's
        document.pop("model", None)
    for name, value in variables(_settings(file, document, _KEYS, "")).items():
        os.environ[name] = os.environ.get(name) or value
    models = [_settings(file, table, _MODEL_KEYS, f" of model {at}") for at, table in enumerate(tables, 1)]
    for number, model in enumerate(models, 1):
        if not model.get("model"):
            raise _bad(file, f'model {number} needs a line such as model = "NAME"')
    for name in _NAMES if models else ():
        if os.environ.get(variable(name)):
            raise _bad(file, f"it has [[models]], so give {flag(name)} ({variable(name)}) only in those tables")
    return models


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise _bad(file, f"it has more than {MAX_BYTES} bytes")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise _bad(file, f"it cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise _bad(file, f"it is not TOML: {error}") from None


def _settings(file: Path, table: Mapping[str, Any], known: Collection[str], where: str) -> dict[str, str]:
    """Spell a table's values as their flags would take them."""
    settings: dict[str, str] = {}
    for key, value in table.items():
        name, values = key.replace("-", "_"), value if isinstance(value, list) else [value]
        if name in _KEYS and name not in known:
            raise _bad(file, f"{key}{where} holds for all models; move it above the first [[models]]")
        if name not in known:
            near = nearest(name, known)
            hint = f"did you mean {flag(near)[2:]}?" if near else "keys are named as in `headrace serve --help`"
            raise _bad(file, f"{key}{where} is no setting; {hint}")
        if name in settings:
            raise _bad(file, f"{key}{where} is there twice")
        if name in _NAMES and isinstance(value, list | dict):
            raise _bad(file, f"{key}{where} must be one name; begin each model with [[models]]")
        if not all(isinstance(it, str | int | float) and "\0" not in str(it) for it in values):
            raise _bad(file, f"{key}{where} must be a text, a number, true or false, or a list of those")
        settings[name] = text = ",".join(map(str, values))
        if text and (_is_path(_FIELDS[name]) or (name in _NAME_OR_PATH and text.startswith(("./", "../")))):
            settings[name] = os.path.abspath(file.parent / os.path.expanduser(text))
    if settings.get("model") != table.get("model"):  # its name stays as written, wherever the file is moved to
        with suppress(ValueError):
            settings.setdefault("served_model_name", model_name(str(table["model"])) or "")
    return settings


def _is_path(field: FieldInfo) -> bool:
    return Path in (field.annotation, *get_args(field.annotation))


def _bad(file: Path, fault: str) -> Failure:
    return Failure(f"--config {file}: {fault}", Exit.BAD_SETTING)
