"""The worker's settings."""

import re
from importlib.metadata import entry_points
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from headrace.messages import Role
from headrace.registry import CUSTOM, ENTRY_POINTS, MODEL_FLAGS, MODEL_SETTINGS, TASKS, EngineName, text_tasks
from headrace.settings.common import (
    DEFAULT_MODEL,
    NAME,
    AnswerSettings,
    BackgroundSettings,
    StoreSettings,
    also_chat,
    folder_path,
    host_name,
    model_name,
)

_TENANT_ENTRY = re.compile(rf"({NAME}|\*):(\d{{1,12}}(?:\.\d{{1,3}})?)", re.ASCII)
_UPSTREAM_URL = re.compile(r"https?://(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:\d{1,5})?(/[\w./~%-]*)?", re.ASCII)


def numbers_by_tenant(entries: str) -> dict[str, float]:
    """Reads `TENANT:NUMBER,TENANT:NUMBER`."""
    numbers: dict[str, float] = {}
    for entry in filter(None, map(str.strip, entries.split(","))):
        match = _TENANT_ENTRY.fullmatch(entry)
        if match is None or not float(match[2]):
            raise ValueError(f"{entry!r} must be TENANT:NUMBER, with a number above 0 and at most three decimals")
        if match[1] in numbers:
            raise ValueError(f"{match[1]!r} is there twice; give each tenant one number")
        numbers[match[1]] = float(match[2])
    return numbers


def _has_custom_tasks(modules: str) -> bool:
    return bool(modules.strip(", ") or entry_points(group=ENTRY_POINTS))


class WorkerSettings(BackgroundSettings, StoreSettings, AnswerSettings):
    model: str = Field(DEFAULT_MODEL, description="A Hugging Face model name, or a folder.")
    revision: str | None = Field(None, description="The model's branch, tag or commit.")
    served_model_name: str | None = Field(None, description="The name that clients use. Default: --model.")
    chat_template: Path | None = Field(None, description="A Jinja file to use in place of the model's chat template.")
    draft_model: str | None = Field(None, description="A small model with the same tokenizer, for speculation.")
    speech_model: str | None = Field(None, description="A Whisper model, which adds the task transcription.")
    voice_model: str | None = Field(
        None, description="Piper voices, by name or .onnx file and separated by commas, which add the task speech."
    )
    embedding_model: str | None = Field(None, description="An embedding model, which adds the task embedding.")
    rerank_model: str | None = Field(None, description="A cross-encoder, which adds the task rerank.")
    task_modules: str = Field("", description="Modules or .py files that define custom tasks, separated by commas.")
    task_concurrency: int = Field(64, ge=1, description="Jobs of custom tasks that run at a time, each in a process.")
    tasks: str = Field(
        ",".join(text_tasks()),
        description=f"The only tasks to take, separated by commas; {CUSTOM} stands for all the custom ones.",
    )
    name: str | None = Field(None, description="The worker's name in status and logs. Default: host and process id.")
    engine: EngineName = Field(
        "auto", description="auto takes paged where it is right; remote calls the server at --upstream-url."
    )
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$",
        description="auto, cpu, mps, cuda (the GPU with the fewest workers) or cuda:N.",
    )
    weights: Literal["auto", "16bit", "8bit", "4bit"] = Field(
        "auto", description="The bits in which the CPU kernels hold weights; auto follows the checkpoint."
    )
    threads: int | None = Field(None, ge=1, description="Compute threads. Default: the cores that it may use.")
    max_model_len: int | None = Field(
        None, ge=2, description="A shorter context than the model's own, in tokens, the answer included."
    )
    kv_cache_mb: int | None = Field(None, ge=1, description="The KV cache's budget. Default: from free memory.")
    memory_share: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The part of the device's free memory from which that default is reckoned. "
        "Default: on a CPU its part of the cores, and else 1.",
    )
    step_tokens: int | None = Field(
        None, ge=1, description="Tokens in one engine step; fewer steadies streams. Default: by device."
    )
    speculation: Literal["auto", "on", "off"] = Field(
        "auto", description="auto speculates for the jobs that ask (infobench does), on for all, off for none."
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with a model.")
    cache_dir: Path | None = Field(
        None, description="For compiled kernels and the results of model checks. Default: ~/.cache/headrace."
    )
    upstream_url: str | None = Field(
        None, repr=False, description="The remote engine's OpenAI-compatible server, as in http://HOST:8000/v1."
    )
    upstream_key: str | None = Field(None, repr=False, description="That server's API key.")
    upstream_model: str | None = Field(None, description="That server's name for the model. Default: --model.")
    upstream_kind: Literal["auto", "vllm", "sglang", "llamacpp", "generic"] = Field(
        "auto", description="Which fields beyond OpenAI's that server honours. auto asks it what it is."
    )
    upstream_tokenizer: str = Field(
        "auto", description="A Hugging Face name, a folder, or none. auto takes --model's, if that server agrees."
    )
    upstream_context: int | None = Field(
        None, ge=2, description="That server's context, in tokens. Default: what it states, or else 32768."
    )
    upstream_concurrency: int = Field(32, ge=1, description="A worker's requests to that server at one time.")
    upstream_timeout_seconds: float = Field(300, gt=0, description="How long a request to that server may be silent.")
    batch_window_ms: float = Field(
        10,
        ge=0,
        validation_alias=also_chat("batch_window_ms"),
        description="How long an idle worker waits for more jobs after the first.",
    )
    batch_max_size: int | None = Field(
        None,
        ge=1,
        validation_alias=also_chat("batch_max_size"),
        description="Jobs that run together, other priorities aside; 1 switches batching off. "
        "Default: 256 on CUDA, else 32.",
    )
    batch_allow_vision: bool = Field(
        False,
        validation_alias=also_chat("batch_allow_vision"),
        description="Let prompts with pictures share a batch on the windowed engine. On paged they always do.",
    )
    affinity_wait_ms: float = Field(
        200,
        ge=0,
        le=60_000,
        description="How long a worker with room leaves a job for the one that has its prefix cached. "
        "0 switches affinity off.",
    )
    stream_interval: int = Field(1, ge=1, description="Tokens in a streamed chunk.")
    stream_hold_ms: float = Field(
        250,
        ge=0,
        description="The longest that tokens wait to be stored and sent together. The wait grows with the load.",
    )
    hang_seconds: float = Field(
        60, gt=0, description="An engine that makes no progress, or a custom task that blocks, for this long has hung."
    )
    adopt_seconds: float = Field(
        60, ge=0, description="How long jobs wait for a worker of their own model revision and task version."
    )
    role: Role = Field("mixed", description="A prefill worker reads prompts, and hands the jobs to decode workers.")
    transfer_host: str = Field("127.0.0.1", description="The address on which it takes pages from other workers.")
    transfer_port: int = Field(0, ge=0, le=65535, description="The port for that. Default: any that is free.")
    transfer_address: str | None = Field(
        None,
        description="The host that others connect to. Default: --transfer-host, or for 0.0.0.0 this host's address.",
    )
    transfer_seconds: float = Field(3, gt=0, description="How long either side of a move waits for the other.")
    tenant_weights: str = Field(
        "", description="TENANT:WEIGHT entries, separated by commas; * stands for each other tenant. Default: 1 each."
    )
    tenant_rates: str = Field(
        "", description="TENANT:TOKENS entries, likewise: the tokens a minute beyond which a tenant's jobs wait."
    )

    _well_formed_host = field_validator("transfer_host")(host_name)
    _well_formed_cache_dir = field_validator("cache_dir", "chat_template")(folder_path)
    _well_formed_name = field_validator("served_model_name")(model_name)

    @field_validator("tenant_weights", "tenant_rates")
    @classmethod
    def _well_formed_numbers(cls, value: str) -> str:
        numbers_by_tenant(value)
        return value

    @field_validator("upstream_url")
    @classmethod
    def _well_formed_upstream(cls, value: str | None) -> str | None:
        if value and not _UPSTREAM_URL.fullmatch(value):
            raise ValueError("it must look like http://HOST:8000/v1, with any key in --upstream-key instead")
        return value

    @field_validator("upstream_key")
    @classmethod
    def _fits_a_header(cls, value: str | None) -> str | None:
        if value and not re.fullmatch(r"[!-~]+", value):
            raise ValueError("it must be printable ASCII, with no spaces or line ends")
        return value

    @model_validator(mode="after")
    def _remote_has_upstream(self) -> Self:
        if (self.engine == "remote") != bool(self.upstream_url):
            raise ValueError("--engine remote and --upstream-url go together; give both or neither")
        return self

    @field_validator("tasks")
    @classmethod
    def _known_tasks(cls, value: str, info: ValidationInfo) -> str:
        """Refuse an unknown task. Custom tasks' names are checked later, once their modules have been imported."""
        names = [name.strip() for name in value.split(",")]
        for name in names:
            if name not in TASKS and not (name and _has_custom_tasks(info.data.get("task_modules", ""))):
                choice = f"choose among {', '.join(TASKS)}, or give --task-modules"
                raise ValueError(f"there is no task {name!r}; {choice}")
        return ",".join(names)

    @model_validator(mode="after")
    def _audio_has_models(self) -> Self:
        for task in ("transcription", "speech"):
            if task in self.task_names and task not in self.other_models:
                raise ValueError(f"the task {task} needs {MODEL_FLAGS[task]}")
        return self

    @model_validator(mode="after")
    def _model_has_one_kind(self) -> Self:
        if len({TASKS[task].needs for task in self.model_tasks}) > 1:
            task = next(task for task in self.model_tasks if task in MODEL_FLAGS)
            raise ValueError(f"--model cannot do all of {', '.join(self.model_tasks)}; give {MODEL_FLAGS[task]}")
        return self

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        """Refuse two kinds of model under one name, since each would overwrite the other's card."""
        for task, model in self.other_models.items() if self.model_tasks else ():
            if model == self.served_name:
                clash = f"--model and {MODEL_FLAGS[task]} would both be served as {model}"
                raise ValueError(f"{clash}; leave one out, or give --model another name with --served-model-name")
        return self

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def other_models(self) -> dict[str, str]:
        """The models beside --model, by task."""
        return {task: model for task, name in MODEL_SETTINGS.items() if (model := getattr(self, name))}

    @property
    def task_names(self) -> list[str]:
        """The built-in tasks that it takes."""
        named = [name for name in self.tasks.split(",") if name in TASKS]
        return named + ([] if "tasks" in self.model_fields_set else list(self.other_models))

    @property
    def custom_tasks(self) -> list[str]:
        """The custom tasks that it takes, by name or as `CUSTOM`."""
        if "tasks" in self.model_fields_set:
            return [name for name in self.tasks.split(",") if name not in TASKS]
        return [CUSTOM] if _has_custom_tasks(self.task_modules) else []

    @property
    def model_tasks(self) -> list[str]:
        """The tasks that --model is for."""
        return [task for task in self.task_names if TASKS[task].needs and task not in self.other_models]
