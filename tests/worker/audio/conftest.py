from collections.abc import Iterator
from dataclasses import dataclass

import pytest
from openai import OpenAI

from headrace import Client
from rig.sounds import VOICE, WHISPER
from rig.stack import Process, Stack


@dataclass
class Studio:
    """A stack with real models, each in a worker of its own."""

    stack: Stack
    url: str
    client: Client
    openai: OpenAI
    whisper: Process
    piper: Process


@pytest.fixture(scope="module")
def studio(needs_redis: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Studio]:
    folder = tmp_path_factory.mktemp("studio")
    with Stack(folder) as stack:
        stack.redis(appendonly="no")
        stack.common["data_dir"] = folder
        whisper = stack.worker(tasks="transcription", speech_model=WHISPER, threads=1)
        piper = stack.worker(tasks="speech", voice_model=VOICE, threads=1)
        stack.worker(tasks="chat", kv_cache_mb=64, threads=1)
        stack.aggregator()
        url = stack.gateway(max_audio_seconds=120).url
        for process in stack.processes:
            process.ready()
        with Client(url) as client, OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as openai:
            yield Studio(stack, url, client, openai, whisper, piper)
