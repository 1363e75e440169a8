"""Reads what sentence-transformers keeps beside a model: its pooling, dense layers, prompts and length limit."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from headrace_worker.engine.disk_cache import digest_of, file_digest
from headrace_worker.engine.interface import LoadError
from headrace_worker.engine.loading.adapter_checkpoint import AdapterCheckpoint
from headrace_worker.engine.loading.checkpoint import Checkpoint
from headrace_worker.engine.models.weights import WeightFiles
from headrace_worker.engine.pooling.head import ACTIVATIONS, MODES, Dense, Transform, normalize

T = TypeVar("T")

_OLD_FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}  # the other modes kept their names
_VECTOR = "sentence_embedding"
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}  # by task


class _Module(Struct):
    type: str
    path: str = ""


class _Modality(Struct):
    method: str
    method_output_name: str | None


class _Transformer(Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: dict[str, Any] = {}

    def check(self) -> None:
        """Refuse what would change the tokens that go in, or what is read of the output."""
        if not (output := _OUTPUTS.get(self.transformer_task)):
            raise LoadError(f"its task is {self.transformer_task}, and not dense embedding or classification")
        if "message" in self.modality_config:
            raise LoadError(
                "it puts each text in a chat template, which is not supported; take message out of modality_config "
                "in its sentence_bert_config.json, and send texts that are in the template already"
            )
        if (text := self.modality_config.get("text")) and text != _Modality("forward", output):
            raise LoadError(f"it reads {text.method_output_name} of {text.method}, which is not supported")
        if self.processing_kwargs.get("text") or self.processing_kwargs.get("common"):
            raise LoadError("it has processing_kwargs for its tokenizer, which are not supported")


class _Model(Struct):
    prompts: dict[str, str] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _Pooling(Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _Dense(Struct):
    in_features: int
    out_features: int
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: str = _VECTOR
    module_output_name: str | None = None


class Modules:
    """A model's sentence-transformers modules.

    Raises LoadError for one that is not understood, since without it the vectors would be wrong.
    """

    modes: tuple[str, ...]  # empty where the model does not say
    transforms: list[Transform]
    prompts: dict[str, str]
    default_prompt: str | None
    longest: int | None
    lowercase: bool
    digest: str  # of all the files that were read

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._digests = home_of_modules(checkpoint), list[str]()
        modules = self._read("modules.json", list[_Module], b"[]")
        model = self._read("config_sentence_transformers.json", _Model) if modules else _Model()
        transformer = self._read("sentence_bert_config.json", _Transformer) if modules else _Transformer()
        transformer.check()
        self.prompts, self.default_prompt = model.prompts or {}, model.default_prompt_name
        if self.default_prompt not in (None, *self.prompts):
            raise LoadError(f"its default prompt {self.default_prompt!r} is not among its prompts")
        self.longest, self.lowercase = transformer.max_seq_length, transformer.do_lower_case
        self.modes, self.transforms = (), []
        for module in modules:
            self._add(module)
        if kept := model.truncate_dim:
            self.transforms.append(lambda vector: vector[:kept])
        self.digest = digest_of(self._digests)

    def _add(self, module: _Module) -> None:
        library, name = module.type.partition(".")[0], module.type.rpartition(".")[2]
        match library == "sentence_transformers" and name, bool(self.modes):
            case "Transformer", False if not module.path:
                pass
            case "Pooling", False:
                self.modes = self._pooling(f"{module.path}/config.json")
            case "Dense", True:
                self.transforms.append(self._dense(module.path))
            case "Normalize", True:
                self.transforms.append(normalize)
            case _:
                raise LoadError(f"its module {module.type} in {module.path or 'its top folder'} is not supported")

    def _pooling(self, name: str) -> tuple[str, ...]:
        config, flags = self._read(name, _Pooling, None), self._read(name, dict[str, Any])
        flagged = [mode for mode in MODES if flags.get(f"pooling_mode_{_OLD_FLAGS.get(mode, mode)}")]
        modes = config.pooling_mode or flagged or "mean"
        modes = [modes] if isinstance(modes, str) else modes
        if unknown := set(modes) - set(MODES):
            raise LoadError(f"its pooling mode {min(unknown)} is not supported")
        if not config.include_prompt and any(self.prompts.values()):
            raise LoadError("its pooling leaves the prompt out (include_prompt), which is not supported")
        return tuple(modes)

    def _dense(self, folder: str) -> Dense:
        config = self._read(f"{folder}/config.json", _Dense, None)
        activation = config.activation_function.rpartition(".")[2]
        if activation not in ACTIVATIONS:
            raise LoadError(f"the activation {config.activation_function} in {folder} is not supported")
        if config.use_residual or config.module_input_name != _VECTOR:
            raise LoadError(f"the dense layer in {folder} has a residual or acts on each token, which is not supported")
        if (output := config.module_output_name) not in (None, _VECTOR):
            raise LoadError(f"the dense layer in {folder} makes {output} and no vector, which is not supported")
        if (file := self._file(f"{folder}/model.safetensors")) is None:
            raise LoadError(f"it has no {folder}/model.safetensors; only safetensors weights are read")
        return dense_layer(WeightFiles([file]), "linear", config.out_features, config.in_features, activation)

    def _read(self, name: str, kind: type[T], absent: bytes | None = b"{}") -> T:
        """Decode a JSON file, or else `absent`."""
        text = file.read_bytes() if (file := self._file(name)) else absent
        if text is None:
            raise LoadError(f"it has no {name}, which modules.json calls for")
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError as error:
            raise LoadError(f"{name} is damaged: {error}") from error

    def _file(self, name: str) -> Path | None:
        file, snapshot = self._checkpoint.folder / name, self._checkpoint.snapshot
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise LoadError(f"modules.json names {name}, which is outside the model")
        if snapshot and file.is_relative_to(snapshot.folder):  # a GGUF file's folder is of our own making
            snapshot.download_if_there(file)
        if not file.is_file():
            return None
        self._digests.append(file_digest(file))
        return file


def home_of_modules(checkpoint: Checkpoint) -> Checkpoint:
    """Find the checkpoint whose folder would have modules.json. An adapter's own comes before its base's."""
    if not isinstance(checkpoint, AdapterCheckpoint):
        return checkpoint
    own = replace(checkpoint, folder=checkpoint.weights[0].parent)
    return own if (own.folder / "modules.json").is_file() else checkpoint.base


def dense_layer(files: WeightFiles, name: str, outputs: int, inputs: int, activation: str = "Identity") -> Dense:
    bias = files.floats(f"{name}.bias", outputs) if f"{name}.bias" in files else 0.0
    return Dense(files.floats(f"{name}.weight", outputs, inputs), bias, activation)
