"""The settings that services share, and those of the aggregator, the controller and `headrace serve`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import AliasChoices, Field, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_ANSWER_BYTES = 64 << 20
NAME = r"[A-Za-z0-9_.-]{1,64}"  # of a tenant or a namespace

_LOGIN, _HOST = r"([^/?#]*@)?", r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:\d{1,5})?"
_REDIS_URL = re.compile(
    rf"(rediss?://{_LOGIN}{_HOST}(/\d*)?"
    rf"|rediss?\+sentinel://{_LOGIN}{_HOST}(,{_HOST})*/[^/?#]+(/\d*)?"
    rf"|unix://{_LOGIN}/[^?#]+)(\?.*)?"
)

# A host that webhooks or media fetches may reach. It is narrower than in a URL, so no parser finds another in it.
_ALLOWED_HOST = r"(?P<host>[a-z0-9][a-z0-9._-]*|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"
_ALLOWED_URL = re.compile(rf"(?P<scheme>https?)://{_ALLOWED_HOST}(?:[/?][!-~]*)?", re.IGNORECASE | re.ASCII)


def data_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "headrace"


def listed(entries: str) -> list[str]:
    return [entry.strip() for entry in entries.split(",") if entry.strip()]


def is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and " " not in text
    except ValueError:
        return False


def also_chat(name: str) -> AliasChoices:
    """Accept `CHAT_<NAME>` as well as `HEADRACE_<NAME>`, which wins."""
    return AliasChoices(f"headrace_{name}", f"chat_{name}")


class CommonSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="HEADRACE_", env_ignore_empty=True, populate_by_name=True, frozen=True, hide_input_in_errors=True
    )

    redis_url: str = Field(
        "redis://127.0.0.1:6379",
        repr=False,
        description="redis://, rediss://, unix:// or redis+sentinel://HOST:PORT,HOST:PORT/MASTER.",
    )
    redis_replicas: int = Field(
        0, ge=0, description="Replicas that must hold a write before a client hears of it. Set it with Sentinel."
    )
    namespace: str = Field("default", pattern=f"^{NAME}$", description="Keeps deployments on one Redis apart.")
    lease_seconds: float = Field(
        8, ge=0.5, allow_inf_nan=False, description="How long a silent service keeps its work."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="The least level logged.")
    log_format: Literal["auto", "text", "json"] = Field("auto", description="auto is text on a terminal, else JSON.")
    otlp_endpoint: str | None = Field(
        None, repr=False, description="Send traces to this OTLP collector, such as http://HOST:4318."
    )

    @field_validator("otlp_endpoint")
    @classmethod
    def _well_formed_endpoint(cls, value: str | None) -> str | None:
        if value and not (is_http_url(value) and "?" not in value and "#" not in value):
            raise ValueError("it must look like http://HOST:4318, which is a collector's port for OTLP over HTTP")
        return value

    @field_validator("redis_url")
    @classmethod
    def _well_formed_url(cls, value: str) -> str:
        if value and not _REDIS_URL.fullmatch(value):
            raise ValueError(
                "it must look like redis://:PASSWORD@HOST:6379, rediss://HOST, unix:///PATH or "
                "redis+sentinel://HOST:PORT,HOST:PORT/MASTER, with any password percent-encoded"
            )
        return value


class BackgroundSettings(CommonSettings):
    """For the services that have no HTTP port of their own."""

    health_port: int | None = Field(None, ge=1, le=65535, description="Answer /health and /ready on this port.")
    health_host: str = Field("127.0.0.1", description="The address for the health port.")


def host_name(value: str) -> str:
    try:
        value.encode("idna")
    except UnicodeError:
        raise ValueError("it must be a host name or an address, such as 127.0.0.1") from None
    return value


def host_list(value: str) -> str:
    for entry in listed(value):
        match = re.fullmatch(_ALLOWED_HOST, entry, re.IGNORECASE | re.ASCII)
        if not match or int(match["port"] or 0) > 65535:
            raise ValueError(f"{entry!r} must be HOST or HOST:PORT, with no scheme, path or wildcard")
    return value


def refusal_reason(url: str, hosts: Iterable[str], flag: str = "--webhook-hosts") -> str | None:
    """Say why nothing may be sent to this URL, or return None. An entry with no port allows only the default one."""
    match = _ALLOWED_URL.fullmatch(url)
    if match is None:
        return "it must be an http or https URL in ASCII, with no user name or password"
    host, usual = match["host"].lower(), 443 if match["scheme"].lower() == "https" else 80
    port = int(match["port"] or usual)
    names = [f"{host}:{port}", *([host] if port == usual else [])]
    if {entry.lower() for entry in hosts}.isdisjoint(names):
        return f"the operator has not allowed {names[-1]} ({flag})"
    return None


def model_name(value: str | None) -> str | None:
    if value is not None and (value == "auto" or not re.fullmatch(r"[^\s,]{1,256}", value) or not value.isprintable()):
        raise ValueError("it must be one name of up to 256 characters, with no spaces or commas, and not auto")
    return value


def folder_path(value: Path | None) -> Path | None:
    if value and os.path.expanduser(value).startswith("~") and not str(value).startswith("~/"):
        raise ValueError(f"there is no home folder {value.parts[0]}")
    return value


class StoreSettings(CommonSettings):
    """Where the file store is. Gateways, aggregators and the workers that take media must agree on it."""

    data_dir: Path = Field(default_factory=data_home, description="Holds files/. Default: ~/.local/share/headrace.")
    files_url: str = Field(
        "", repr=False, description="The file store: a folder, or an fsspec URL. Default: files/ in --data-dir."
    )
    disk_reserve_mb: int | None = Field(
        None,
        ge=0,
        description="Free space that a local file store leaves to Redis. Default: 256, or a quarter of a smaller disk.",
    )

    _well_formed_data_dir = field_validator("data_dir")(folder_path)


class FileSettings(StoreSettings):
    """The settings for batches and webhooks, on which gateways and aggregators must agree."""

    webhook_hosts: str = Field(
        "", description="HOST or HOST:PORT entries that webhooks may go to, separated by commas."
    )

    _well_formed_webhook_hosts = field_validator("webhook_hosts")(host_list)


class AnswerSettings(CommonSettings):
    """For the services that store answers."""

    max_answer_bytes: int = Field(
        MAX_ANSWER_BYTES,
        ge=1024,
        description="A request with a larger answer fails. Give workers and aggregators the same value.",
    )


class AggregatorSettings(BackgroundSettings, FileSettings, AnswerSettings):
    retention_seconds: float = Field(
        86_400,
        gt=0,
        allow_inf_nan=False,
        description="How long a finished request is kept. If given, it also cuts short those already stored.",
    )
    finished_max_bytes: int = Field(
        256 << 20, ge=0, description="Redis's memory for finished requests. Beyond it the oldest go to the file store."
    )
    feed_jobs: int = Field(
        2048, ge=1, description="The most prompts of one batch to keep queued. Keep it above what all workers run."
    )


class ControllerSettings(BackgroundSettings):
    migration: bool = Field(True, description="Move running jobs from crowded workers to free ones.")


class ServeSettings(CommonSettings):
    """`headrace serve` also takes the settings of the services that it starts."""

    config: Path | None = Field(None, description="A TOML file of these flags, with a table for each model.")
    model: str = Field(DEFAULT_MODEL, description="A Hugging Face model name, or a folder.")
    workers: str = Field(
        "1",
        coerce_numbers_to_str=True,
        description="Model workers, among which the cores are divided: N, or MIN:MAX to follow the load. "
        "With several GPUs the default is one for each.",
    )
    data_dir: Path = Field(
        default_factory=data_home,
        description="Where the private Redis keeps the queue, beside files/. Default: ~/.local/share/headrace.",
    )
    redis_url: str = Field("", repr=False, description="The Redis to use. Default: a private one, in --data-dir.")
    redis_memory_mb: int | None = Field(
        None,
        ge=0,
        le=1 << 30,
        description="The private Redis's maxmemory; 0 for none. Default: a quarter of the machine's or container's.",
    )

    @field_validator("workers")
    @classmethod
    def _number_or_range(cls, value: str) -> str:
        match = re.fullmatch(r"(\d{1,4})(?::(\d{1,4}))?", value.strip(), re.ASCII)
        if match is None:
            raise ValueError("it must be a number of workers, or MIN:MAX as in 1:4")
        if match[2] and not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError("MIN must be from 1 to MAX; gateways learn of a model only from a running worker")
        return value

    @property
    def worker_range(self) -> tuple[int, int]:
        least, _, most = self.workers.partition(":")
        return int(least), int(most or least)
