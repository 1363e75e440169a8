"""The stack that a run starts when it is given no URL: `headrace serve`, with a port, a key and data of its own."""

import argparse
import importlib.util
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace.settings.gateway import GatewaySettings
from headrace.settings.serve import ServeSettings
from headrace.settings.worker import WorkerSettings
from headrace_cli.failure import PERMANENT, Exit, Failure
from headrace_cli.flags import flag, load, variable
from headrace_cli.private_redis import find_server
from headrace_cli.run.answering import Server
from headrace_cli.run.batches import connected
from headrace_cli.run.options import Options
from headrace_cli.run.progress import Progress
from headrace_cli.watchdog import WatchedProcess

# Variables that are meant for a deployment would make this stack join it, or collide with it.
_NOT_INHERITED = (
    "redis_url",
    "redis_replicas",
    "namespace",
    "host",
    "health_port",
    "health_host",
    "files_url",
    "data_dir",
)
_TASK_SETTINGS = (
    "mmlu_",
    "infobench_",
    "max_new_tokens",
    "max_prompt_tokens",
    "media_",
    "max_media_",
    "max_image_",
    "max_video_",
    "max_audio_",
)
_MEDIA_BODY_BYTES = 64 << 20  # a row holds its files, in base64
_STOP_SECONDS = 30.0
_VOLATILE_PART_ROWS = 64  # where the queue dies with the stack, only collected parts outlast a crash


def add_flags(parser: argparse.ArgumentParser) -> list[str]:
    """Adds the stack's settings to the run's own, and returns their names."""
    fields = {"workers": ServeSettings.model_fields["workers"], **WorkerSettings.model_fields}
    fields |= {name: field for name, field in GatewaySettings.model_fields.items() if name.startswith(_TASK_SETTINGS)}
    names = [name for name in fields if name not in _NOT_INHERITED]
    for name in names:
        if name != "model":
            is_switch = fields[name].annotation is bool
            parser.add_argument(flag(name), action=argparse.BooleanOptionalAction if is_switch else "store")
    return names


def configure(options: Options) -> dict[str, Any]:
    """Sets the variables that the stack inherits. Returns those that say which model answers."""
    for name in (*_NOT_INHERITED, "api_keys", "operator_keys"):
        os.environ.pop(variable(name), None)
    settings = dict(options.stack)
    if options.task == "graph":
        settings.setdefault("tasks", "graph")  # which loads no model
    if options.task == "transcription":
        settings.setdefault("tasks", "transcription")
    if "max_tokens" in options.sampling:
        settings.setdefault("max_new_tokens", max(options.sampling["max_tokens"], load(GatewaySettings).max_new_tokens))
    if options.media:
        settings["max_body_bytes"] = max(_MEDIA_BODY_BYTES, load(GatewaySettings).max_body_bytes)
    os.environ.update({variable(name): str(value) for name, value in settings.items()})
    serve, worker, gateway = load(ServeSettings), load(WorkerSettings), load(GatewaySettings)
    if any(kind == "audio" for kind, _ in options.media) and not worker.speech_model:
        raise Failure("--audio needs --speech-model, such as openai/whisper-small", Exit.BAD_SETTING)
    deciding = worker.model_dump(include={"revision", "weights", "speech_model"}, exclude_defaults=True)
    for name, value in gateway.model_dump(exclude_defaults=True).items():
        if name.startswith(("mmlu_", "infobench_", "max_video_frames")):
            deciding[name] = value
    return {"model": None if worker.task_names in (["graph"], ["transcription"]) else serve.model, **deciding}


@contextmanager
def started(folder: Path, progress: Progress) -> Iterator[Server]:
    """WatchedProcess, so that it ends however this process does."""
    folder.mkdir(exist_ok=True)
    log, key, port = folder / "serve.log", secrets.token_hex(24), _free_port()
    own = {"data_dir": str(folder), "port": str(port), "api_keys": key}
    env = {variable("log_format"): "text"} | os.environ | {variable(name): value for name, value in own.items()}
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
            yield Server(batches, "") if durable else Server(batches, "", _VOLATILE_PART_ROWS)
    finally:
        _stop(serve)


def _stop(serve: WatchedProcess) -> None:
    try:
        serve.ask_to_stop()
        deadline = time.monotonic() + _STOP_SECONDS
        while not serve.ended() and time.monotonic() < deadline:
            time.sleep(0.02)
    finally:  # a second Ctrl-C does not wait
        serve.close()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
