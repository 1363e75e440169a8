from types import SimpleNamespace

import httpx
import pytest
from openai import OpenAI

from headrace import Client
from rig.retrieval import EMBEDDER, RERANKER
from rig.stack import PATIENCE, Stack


@pytest.fixture(scope="module")
def library(needs_redis, tmp_path_factory):
    """A stack with an embedding model as --model, and a reranker by its own flag."""
    folder = tmp_path_factory.mktemp("library")
    with Stack(folder) as stack:
        stack.redis(appendonly="no")
        stack.common["data_dir"] = folder
        embedder = stack.worker(model=EMBEDDER, threads=1)
        stack.worker(tasks="rerank", rerank_model=RERANKER, threads=1)
        stack.aggregator()
        url = stack.gateway().url
        for process in stack.processes:
            process.ready()
        with (
            Client(url) as client,
            OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as openai,
            httpx.Client(base_url=url, timeout=PATIENCE) as http,
        ):

            def post(path, expect=200, **body):
                reply = http.post(path, json=body)
                assert reply.status_code == expect, reply.text
                return reply.json()

            yield SimpleNamespace(
                stack=stack, url=url, client=client, openai=openai, http=http, post=post, embedder=embedder
            )
