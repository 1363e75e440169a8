"""The gateway's settings."""

import re
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from headrace.registry import text_tasks
from headrace.settings.common import NAME, FileSettings, also_chat, host_list, host_name, listed, model_name

_KEY_ENTRY = re.compile(rf"(?:({NAME}):)?([!-9;-~]{{16,}})")
DEFAULT_TENANT = "default"
# The settings that turn a body into jobs. A batch stores them, so that any aggregator treats its rows alike.
FOR_ROWS = (
    *("model", "max_prompt_tokens", "max_new_tokens", "max_body_bytes", "max_choices", "speculate_tasks"),
    *("queue_max_jobs", "queue_max_bytes", "mmlu_method", "mmlu_samples", "mmlu_temperature", "mmlu_max_tokens"),
    *("infobench_refine", "infobench_temperature", "infobench_max_tokens"),
    *("media_hosts", "max_media_bytes", "max_media_parts", "max_image_pixels", "max_video_seconds", "max_video_frames"),
    *("max_audio_seconds", "generation_config"),
)


def tenants_by_key(entries: str) -> dict[str, str]:
    """Reads `TENANT:KEY,TENANT:KEY`. A key with no tenant is the default tenant's."""
    tenants: dict[str, str] = {}
    for number, entry in enumerate(listed(entries), 1):
        match = _KEY_ENTRY.fullmatch(entry)
        if match is None:
            raise ValueError(
                f"entry {number} must be KEY or TENANT:KEY, with a tenant of letters, digits and _.- and a key of "
                "at least 16 characters without spaces or colons; `openssl rand -hex 24` makes one"
            )
        tenant = match[1] or DEFAULT_TENANT
        if tenants.setdefault(match[2], tenant) != tenant:
            raise ValueError(f"entry {number} repeats another tenant's key; give each tenant its own")
    return tenants


class GatewaySettings(FileSettings):
    host: str = Field("127.0.0.1", description="The address to listen on. Beyond loopback it needs --api-keys.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    served_model_name: str | None = Field(None, description="Replaces --model, so that workers can share its settings.")
    model: str | None = Field(None, description="The model for requests that name none. Default: the workers' model.")
    unlist_seconds: float = Field(
        300, ge=0, le=1e9, description="A model leaves /v1/models once it has had no worker this long."
    )

    api_keys: str = Field("", repr=False, description="TENANT:KEY entries, separated by commas.")
    operator_keys: str = Field(
        "",
        repr=False,
        description="Like --api-keys; these also open /v1/status, and see and can abort every tenant's work.",
    )
    allow_anonymous: bool = Field(False, description="Listen beyond loopback with no keys, open to whoever connects.")
    cors_origins: str = Field("", description="Web origins that may call the API, separated by commas.")

    streaming: bool = Field(True, description="Offer streamed replies.")
    abort: bool = Field(True, description="Offer the abort routes.")
    keep_alive_seconds: float = Field(10, gt=0, description="The longest silence on an open stream.")
    no_worker_seconds: float = Field(
        15, ge=0, description="A waiting client gets an error once its task has had no worker this long. 0: never."
    )
    stall_seconds: float = Field(
        300, gt=0, le=86_400, description="How long a client may send none of its body, or read none of its reply."
    )
    drain_seconds: float = Field(3, ge=0, description="How long open replies may go on after a signal to stop.")

    max_prompt_tokens: int | None = Field(
        None,
        ge=1,
        validation_alias=also_chat("max_prompt_tokens"),
        description="The longest prompt. Default: what the model's context allows.",
    )
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        validation_alias=also_chat("max_new_tokens"),
        description="The highest max_tokens. Default: what the model's context allows.",
    )
    generation_config: bool = Field(
        True, description="Where a request gives no sampling settings, use those in the model's generation_config.json."
    )
    max_body_bytes: int = Field(8 << 20, ge=1024, description="The largest request body.")
    max_unread_bytes: int = Field(
        1 << 30,
        ge=1,
        description="Bytes of long replies that wait for one tenant's clients, beyond which they get 429.",
    )
    max_choices: int = Field(2048, ge=1, description="The most choices in a request: its prompts times n.")
    queue_max_jobs: int = Field(100_000, ge=1, description="Unfinished prompts beyond which requests get 429.")
    queue_max_bytes: int = Field(1 << 30, ge=1, description="The same bound, on their size.")
    max_file_bytes: int = Field(4 << 30, ge=1, description="The largest upload.")
    file_retention_seconds: int = Field(
        30 * 86_400, ge=1, description="The longest that a file, or a batch that has ended, is kept."
    )

    media_hosts: str = Field(
        "", description="HOST or HOST:PORT entries that media may be fetched from, separated by commas."
    )
    max_media_bytes: int = Field(32 << 20, ge=1, description="The largest media file. A data URL counts as body too.")
    max_media_parts: int = Field(32, ge=1, description="The most media files in a conversation.")
    max_image_pixels: int = Field(50_000_000, ge=1, le=178_000_000, description="The largest picture or video frame.")
    max_video_seconds: float = Field(600, gt=0, description="The longest video.")
    max_video_frames: int = Field(16, ge=1, description="The most frames that a video is sampled to.")
    max_audio_seconds: float = Field(1800, gt=0, description="The longest recording, or all of a conversation's.")

    speculate_tasks: str = Field("infobench", description="The tasks that ask for speculation, separated by commas.")
    mmlu_method: Literal["vote", "score"] = Field("vote", description="Vote among samples, or score the options.")
    mmlu_samples: int = Field(5, ge=1, le=128, description="Samples in a multiple-choice vote.")
    mmlu_temperature: float = Field(0.3, ge=0, le=2, description="The temperature of those samples.")
    mmlu_max_tokens: int = Field(50, ge=1, description="The length of each sample.")
    infobench_refine: bool = Field(True, description="Refine the draft of an open answer in a second pass.")
    infobench_temperature: float = Field(0.7, ge=0, le=2, description="The temperature of both passes.")
    infobench_max_tokens: int = Field(1024, ge=1, description="The length of each pass.")

    _well_formed_host = field_validator("host")(host_name)

    _well_formed_name = field_validator("served_model_name")(model_name)

    @field_validator("model")
    @classmethod
    def _as_served(cls, value: str | None, info: ValidationInfo) -> str | None:
        return info.data.get("served_model_name") or value

    @field_validator("api_keys", "operator_keys")
    @classmethod
    def _well_formed_keys(cls, value: str) -> str:
        tenants_by_key(value)
        return value

    _well_formed_media_hosts = field_validator("media_hosts")(host_list)

    @field_validator("speculate_tasks")
    @classmethod
    def _known_tasks(cls, value: str) -> str:
        for name in listed(value):
            if name not in text_tasks() and name != "none":
                raise ValueError(f"there is no task {name!r}; choose among {', '.join(text_tasks())}, or none")
        return value
