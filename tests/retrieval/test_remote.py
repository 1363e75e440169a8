"""The remote engine in front of llama.cpp's server, and of another Headrace."""

import os

import pytest

from headrace import ApiError, Client, HeadraceError
from rig.retrieval import EMBEDDER, RERANKER, short_texts, write_bert_gguf
from rig.stack import Gateway, flags, free_port, needed

TEXTS = ["Water turns the mill's wheel.", "Привет, 世界 🙂", *short_texts(6)]
QUERY, DOCUMENTS = "What turns a mill?", ["Cats purr.", "Water turns a mill.", "The mill is old."]
LONG = "mill " * 600


def front(stack, embedding_url, rerank_url, **settings):
    stack.redis(appendonly="no")
    remote = {"engine": "remote", **settings}
    stack.worker(model=EMBEDDER, tasks="embedding", upstream_url=f"{embedding_url}/v1", **remote)
    stack.worker(rerank_model=RERANKER, tasks="rerank", upstream_url=f"{rerank_url}/v1", **remote)
    stack.aggregator()
    url = stack.gateway().url
    for process in stack.processes:
        process.ready()
    return Client(url)


def test_text_is_passed_on_and_a_refusal_names_its_index(library, stack):
    with front(stack, library.url, library.url, upstream_tokenizer="none") as client:
        assert client.embed(TEXTS) == library.client.embed(TEXTS)
        assert client.embed(TEXTS, dimensions=8) == library.client.embed(TEXTS, dimensions=8)
        ours, theirs = client.rerank(QUERY, DOCUMENTS), library.client.rerank(QUERY, DOCUMENTS)
        assert [(it.index, pytest.approx(it.score)) for it in ours] == [(it.index, it.score) for it in theirs]
        with pytest.raises(HeadraceError, match=r"ended as failed: .* at index 300: .* answered 400"):
            client.embed(["a"] * 300 + [LONG, "b"])  # the first job succeeds
        with pytest.raises(ApiError, match="truncate is not supported"):
            client.embed([LONG], truncate=True)


def test_llama_cpp_embeds_and_reranks_through_a_restart(library, stack):
    def llama(model, mode):
        write_bert_gguf(model, path := stack.directory / f"{mode}.gguf")
        settings = {"model": path, "alias": model, "host": "127.0.0.1", "port": (port := free_port()), mode: True}
        settings |= {"threads": 1, "parallel": 1, "ctx_size": 512, "batch_size": 1024, "ubatch_size": 1024}
        program = os.environ.get("LLAMA_SERVER") or needed("llama-server")
        return stack.run("llama", [program, *flags(settings)], f"http://127.0.0.1:{port}", Gateway)

    embedder, reranker = llama(EMBEDDER, "embeddings"), llama(RERANKER, "reranking")
    with front(stack, embedder.url, reranker.url) as client:
        embedder.restart()
        for ours, theirs in zip(client.embed(TEXTS), library.client.embed(TEXTS), strict=True):
            assert sum(a * b for a, b in zip(ours, theirs, strict=True)) > 0.999
        with pytest.raises(ApiError, match=r"input\[1\] has 602"):
            client.embed(["a", LONG])
        assert client.embed([LONG], truncate=True) == client.embed(["mill " * 510])
        ranking = client.rerank(QUERY, DOCUMENTS)
        assert ranking[0].index == 1 and all(0 < it.score < 1 for it in ranking)
        with pytest.raises(HeadraceError, match="at index 1"):
            client.rerank(QUERY, ["a", LONG])
