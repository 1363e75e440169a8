"""The stack that a run starts when it is given no URL: `headrace serve`, with a port, a key and data of its own."""

import argparse
import asyncio
import importlib.util
import os
import re
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from headrace.client.bulk.batches import Batches
from headrace.client.bulk.progress import Progress
from headrace.registry import MODEL_SETTINGS
from headrace.service import CannotStart
from headrace.settings.common import ServeSettings, listed
from headrace.settings.gateway import GatewaySettings
from headrace.settings.worker import WorkerSettings
from headrace_cli.arguments import flag, variable, variables
from headrace_cli.failure import PERMANENT, Exit, Failure
from headrace_cli.flags import load
from headrace_cli.run.options import Options
from headrace_cli.run.server import connected
from headrace_cli.serve.private_redis import find_server
from headrace_cli.serve.supervisor import WatchedProcess, stop_all
from headrace_worker.custom.processes import Host
from headrace_worker.engine.disk_cache import file_digest

# These variables are meant for a deployment. With them, this stack would join it or collide with it.
_NOT_INHERITED = (
    *("redis_url", "redis_replicas", "namespace", "files_url", "data_dir"),
    *("config", "host", "health_port", "health_host"),
)
_TASK_SETTING = re.compile(
    "generation_config|mmlu_|infobench_|media_|max_(new_tokens|prompt_tokens|media_|image_|video_|audio_)"
)
_MEDIA_BODY_BYTES = 64 << 20  # a row holds its files, in base64
_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_STOP_SECONDS = 30.0
_VOLATILE_PART_ROWS = 64  # fakeredis loses its queue in a crash, so small batches keep that loss small


def add_flags(parser: argparse.ArgumentParser) -> list[str]:
    """Add a flag for each setting of the stack, and return the settings' names."""
    fields = {"workers": ServeSettings.model_fields["workers"], **WorkerSettings.model_fields}
    fields |= {name: field for name, field in GatewaySettings.model_fields.items() if _TASK_SETTING.match(name)}
    names = [name for name in fields if name not in _NOT_INHERITED]
    for name in names:
        if name != "model":
            is_switch = fields[name].annotation is bool
            parser.add_argument(flag(name), action=argparse.BooleanOptionalAction if is_switch else "store")
    return names


def configure(options: Options) -> dict[str, Any]:
    """Set the variables that the stack will inherit, and return the settings that decide its answers."""
    for name in (*_NOT_INHERITED, "api_keys", "operator_keys"):
        os.environ.pop(variable(name), None)
    settings = dict(options.stack)
    if options.task in ("graph", "transcription"):  # a worker that takes only these loads no language model
        settings.setdefault("tasks", options.task)
    if options.embed:  # its model takes the place of --model, and so gets that one's workers and settings
        named = settings.pop("embedding_model", None) or options.model or load(WorkerSettings).embedding_model
        settings |= {"model": named or _EMBEDDING_MODEL, "tasks": "embedding"}
        options.model = None  # the stack has no other
        for name in MODEL_SETTINGS.values():
            os.environ.pop(variable(name), None)
    if "max_tokens" in options.sampling and (ceiling := load(GatewaySettings).max_new_tokens):
        settings.setdefault("max_new_tokens", max(options.sampling["max_tokens"], ceiling))
    if options.media:
        settings["max_body_bytes"] = max(_MEDIA_BODY_BYTES, load(GatewaySettings).max_body_bytes)
    os.environ.update(variables(settings))
    serve, worker, gateway = load(ServeSettings), load(WorkerSettings), load(GatewaySettings)
    if any(kind == "audio" for kind, _ in options.media) and not worker.speech_model:
        raise Failure("--audio needs --speech-model, such as openai/whisper-small", Exit.BAD_SETTING)
    names = {"revision", "weights", "speech_model", "max_model_len"}
    deciding = worker.model_dump(include=names, exclude_defaults=True)
    if worker.chat_template:
        with suppress(OSError):  # the stack refuses a file that it cannot read
            deciding["chat_template"] = file_digest(worker.chat_template.expanduser())
    for name, value in gateway.model_dump(exclude_defaults=True).items():
        if name.startswith(("mmlu_", "infobench_", "max_video_frames", "generation_config")):
            deciding[name] = value
    return {"model": None if worker.task_names in (["graph"], ["transcription"]) else serve.model, **deciding}


def custom_tasks(options: Options) -> list[dict[str, Any]]:
    """Describe the custom tasks that the stack will have. A run needs their schemas before it starts one."""

    async def cards() -> list[dict[str, Any]]:
        with closing(Host(listed(options.stack.get("task_modules") or load(WorkerSettings).task_modules))) as host:
            return [*map(msgspec.to_builtins, await host.load())]

    try:
        return asyncio.run(cards())
    except CannotStart as error:
        raise Failure(str(error), Exit.CANNOT_START) from error


@contextmanager
def started(folder: Path, progress: Progress) -> Iterator[Batches]:
    """Run the stack, and give a client for it once it is ready. A watchdog ends it if this process is killed."""
    folder.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log, key = folder / "serve.log", secrets.token_hex(24)
    own = variables({"data_dir": folder, "port": port, "api_keys": key})
    env = {variable("log_format"): "text"} | os.environ | own
    durable = find_server() is not None
    if not durable and importlib.util.find_spec("fakeredis"):
        progress.say("There is no redis-server or valkey-server, so after a crash a few hundred rows may run again.")
    with log.open("wb") as output:
        serve = WatchedProcess([sys.executable, "-m", "headrace_cli", "serve"], env=env, stdout=output, stderr=output)

    def check() -> None:
        if serve.ended():
            status = serve.close()
            lines = log.read_text(errors="replace").splitlines()
            cause = next((line for line in lines if line.startswith("headrace ")), "".join(lines[-1:]))
            code = Exit(status) if status in PERMANENT else Exit.FAILED
            raise Failure(f"the run's stack has stopped: {cause} (its log is {log})", code)

    try:
        while b"Headrace is ready" not in log.read_bytes():
            check()
            time.sleep(0.05)
        with connected(f"http://127.0.0.1:{port}", key, check) as batches:
            part_rows = batches.part_rows if durable else _VOLATILE_PART_ROWS
            yield replace(batches, server="", part_rows=part_rows)
    finally:
        stop_all([serve], _STOP_SECONDS)
