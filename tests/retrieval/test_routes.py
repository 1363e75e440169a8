"""The routes, the client and the example, with real models."""

import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from headrace import AsyncClient, HeadraceError
from rig.retrieval import EMBEDDER, RERANKER, short_texts
from rig.stack import LOADING_PATIENCE, PATIENCE, free_port, wait_for

TEXTS = ["Water turns the mill's wheel.", "A stream drives the millwheel.", "Кошки мурлычут.", ""]
QUERY, DOCUMENTS = "What turns a mill?", ["Cats purr.", "Water turns a mill.", "The mill is old."]
LONG = "mill " * 600


def dot(one, other):
    return sum(a * b for a, b in zip(one, other, strict=True))


def vectors_of(reply):
    assert [it["index"] for it in reply["data"]] == list(range(len(reply["data"])))
    return [it["embedding"] for it in reply["data"]]


def test_every_form_of_input_and_output_gives_the_same_vectors(library):
    reply = library.openai.embeddings.create(model=EMBEDDER, input=TEXTS)  # which asks for base64
    vectors = vectors_of(reply.model_dump())
    assert dot(vectors[0], vectors[1]) > 0.5 > dot(vectors[0], vectors[2])
    assert vectors == vectors_of(library.post("/v1/embeddings", input=TEXTS)) == library.client.embed(TEXTS)
    alias = library.post("/v1/embeddings", model="text-embedding-3-small", input=TEXTS[1])
    assert (alias["model"], vectors_of(alias)) == (EMBEDDER, [vectors[1]])

    tokens = [library.post("/tokenize", model=EMBEDDER, prompt=text)["tokens"] for text in TEXTS]
    assert vectors_of(library.post("/v1/embeddings", input=tokens)) == vectors
    assert vectors_of(library.post("/v1/embeddings", input=tokens[0])) == vectors[:1]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, tokens))


def test_a_shortened_vector_is_normalized_again(library):
    [whole], [short] = library.client.embed(TEXTS[:1]), library.client.embed(TEXTS[:1], dimensions=32)
    assert short == pytest.approx([value / math.hypot(*whole[:32]) for value in whole[:32]], abs=1e-7)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_documents_are_ranked(library, path):
    mixed = [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]
    results = library.post(path, query=QUERY, documents=mixed, return_documents=True)["results"]
    assert [(it["index"], it["document"]["text"]) for it in results] == [(at, DOCUMENTS[at]) for at in (1, 2, 0)]
    assert 1 > results[0]["relevance_score"] > 0.9 > 0.001 > results[2]["relevance_score"] > 0
    del results[0]["document"]
    assert library.post(path, model="rerank-v3.5", query=QUERY, documents=DOCUMENTS, top_n=1)["results"] == results[:1]


async def test_a_ranking_spans_jobs(library):
    documents = [*short_texts(300, words=1), DOCUMENTS[1]]
    async with AsyncClient(library.url) as client:
        ranking = await client.rerank(QUERY, documents, request_id="spanning")
        assert {it.job for it in await client.timeline("spanning")} >= {0, 1}
        assert await client.embed(TEXTS) == library.client.embed(TEXTS)
    assert (ranking[0].index, sorted(it.index for it in ranking)) == (300, list(range(301)))
    assert [it.score for it in ranking] == sorted((it.score for it in ranking), reverse=True)


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": ["a", LONG]}, "input[1]", "is 256 tokens, but input[1] has 602"),
        ({"input": []}, "input", "length >= 1"),
        ({"input": ["a", [1]]}, "input", "mixes kinds"),
        ({"input": ["a"] * 2049}, "input", "limit is 2048"),
        ({"input": [[101, 99999, 102]]}, "input[0]", "99999"),
        ({"input": [[]], "add_special_tokens": False}, "input[0]", "no tokens"),
        ({"input": "a", "dimensions": 385}, "dimensions", "only 384"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "from 3 to 256"),
        ({"input": "a", "prompt_name": "title"}, "prompt_name", EMBEDDER),
        ({"input": "a", "stream": True}, "stream", "not supported"),
        ({"input": "a", "model": RERANKER}, "model", "/v1/rerank"),
        ({"query": "a", "documents": ["a", "b", LONG]}, "documents[2]", "is 512 tokens, but with the query"),
        ({"query": "a", "documents": [{"title": "a"}]}, "documents[0]", "text"),
        ({"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields", "not supported"),
    ],
)
def test_refusals(library, body, param, words):
    error = library.post("/v1/rerank" if "query" in body else "/v1/embeddings", 400, **body)["error"]
    assert error["param"] == param and words in error["message"]


def test_long_text_is_cut_on_request(library):
    assert library.client.embed([LONG], truncate=True) == library.client.embed(["mill " * 254])
    [cut] = library.post("/v2/rerank", query=QUERY, documents=[LONG], max_tokens_per_doc=3)["results"]
    assert cut["relevance_score"] == library.client.rerank(QUERY, ["mill mill mill"])[0].score


def test_a_named_request_is_answered_once_and_counted(library):
    def counted():
        lines = library.http.get("/metrics").text.splitlines()
        wanted = ("headrace_prompt_tokens_total", 'task="embedding"', 'priority="high"')
        return sum(float(line.split()[-1]) for line in lines if all(it in line for it in wanted))

    body = {"model": EMBEDDER, "input": TEXTS[0], "request_id": "once", "priority": "high"}
    library.post("/v1/requests", 202, **body)
    reply = library.post("/v1/embeddings", **body)
    assert reply == library.post("/v1/embeddings", **body) == library.client.get("once").raw
    library.post("/v1/embeddings", 409, **body | {"input": "other"})
    assert wait_for(counted, "the tokens to be counted", every=0.2) == reply["usage"]["prompt_tokens"]
    assert library.http.get("/v1/requests/once/events").status_code == 400


def test_an_aborted_request_is_an_error_and_not_a_short_list(library):
    library.embedder.freeze()
    try:
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(library.post, "/v1/embeddings", 409, input=TEXTS, request_id="doomed")
            wait_for(lambda: library.http.get("/v1/requests/doomed").is_success, "the request to be stored")
            assert library.client.abort("doomed") == "aborted"
            assert waiting.result()["error"]["code"] == "request_aborted"
    finally:
        library.embedder.thaw()
    assert library.client.wait("doomed").raw["data"] == []
    with pytest.raises(HeadraceError, match="ended as expired"):
        library.client.embed(list(short_texts(2000)), deadline_seconds=0.001)


def test_a_batch_has_rows_of_both_kinds(library):
    rows = [
        {"body": {"input": TEXTS}},
        {"url": "/v1/rerank", "body": {"query": QUERY, "documents": DOCUMENTS}},
        {"body": {"input": LONG}},
    ]
    lines = "\n".join(json.dumps({"custom_id": str(at)} | row) for at, row in enumerate(rows))
    openai = library.openai
    file = openai.files.create(file=("rows.jsonl", lines.encode()), purpose="batch")
    id = openai.batches.create(input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h").id
    batch = wait_for(lambda: (it := openai.batches.retrieve(id)).status == "completed" and it, "the batch", every=0.1)
    output = openai.files.content(batch.output_file_id).text.splitlines()
    vectors, ranking = (json.loads(line)["response"]["body"] for line in output)
    assert vectors_of(vectors) == library.client.embed(TEXTS)
    assert [it["index"] for it in ranking["results"]] == [1, 2, 0]
    assert json.loads(openai.files.content(batch.error_file_id).text)["error"]["code"] == "context_length_exceeded"


def test_the_example_finds_its_source_and_answers(library, stack):
    stack.common |= library.stack.common
    stack.worker(tasks="chat", kv_cache_mb=64, threads=1).ready()
    script = Path(__file__).parents[2] / "examples" / "retrieval.py"
    example = stack.run("example", [sys.executable, str(script)], env={"HEADRACE_URL": library.url})
    assert example.wait(LOADING_PATIENCE) == 0
    first, _, answer = example.output.split("\n", 2)
    assert first.startswith("Source: A headrace is the channel") and "water" in answer


def test_doctor_knows_these_models(library, stack):
    for flags in (
        ["--url", library.url],
        ["--model", EMBEDDER, "--data-dir", str(stack.directory), "--port", str(free_port())],
    ):
        doctor = stack.run("doctor", [sys.executable, "-m", "headrace_cli", "doctor", "--json", *flags])
        doctor.wait(PATIENCE)
        findings = json.loads(doctor.output)["findings"]
        said = " ".join(it["text"] for it in findings if it["level"] == "ok")
        assert EMBEDDER in said and "embedding" in said
