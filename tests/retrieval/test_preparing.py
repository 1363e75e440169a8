"""What becomes of a request's texts on their way into jobs."""

import json
from types import SimpleNamespace

import pytest
import tiktoken
import tokenizers
from msgspec.structs import replace
from tokenizers.processors import RobertaProcessing

from headrace.messages import Card, Job, Member, PoolingConfig, decode, encode
from headrace.messages.passages import pack, unpack
from headrace.protocols.openai.requests import parse
from headrace.requests.errors import ApiError
from headrace.requests.jobs import prepare
from headrace.requests.models import Models
from headrace.requests.pooling import JOB_PASSAGES, JOB_TOKENS
from headrace.settings.gateway import GatewaySettings
from headrace.settings.worker import WorkerSettings
from headrace.tokenizer import WINDOW, Tokenizer
from headrace_worker.engine.remote.discovery import read_tokenizer
from rig.retrieval import RERANKER, short_texts

CONTEXT = 16


@pytest.fixture(scope="module")
def bert():
    return read_tokenizer(RERANKER, None)


def with_processor(tokenizer, processor):
    backend = tokenizers.Tokenizer.from_str(tokenizer.vocabulary.tokenizer_json)
    backend.post_processor = processor
    return Tokenizer(replace(tokenizer.vocabulary, tokenizer_json=backend.to_str()))


def models_with(tokenizer, context=CONTEXT, kinds=None, members=(), default=None, **pooling):
    common = {"revision": "r", "context": context, "vocab_size": 30522, "eos_tokens": (), "engine": "none"}
    common["tokenizer"], config = tokenizer.digest, PoolingConfig(dimensions=8, **pooling)
    kinds = {"e": "embedding", "r": "rerank"} if kinds is None else kinds

    async def cards():
        return {
            name: Card(model=name, kind=kind, pooling=None if kind == "text" else config, **common)
            for name, kind in kinds.items()
        }

    async def running():
        return members

    models = Models(SimpleNamespace(cards=cards, members=running), default)
    models._tokenizers[tokenizer.digest] = tokenizer
    return models


async def jobs_of(models, **body):
    request = parse(json.dumps(body).encode(), embedders=["auto"])
    return [job for _, job in (await prepare(request, "default", GatewaySettings(), models, None)).jobs]


async def passages_of(models, **body):
    return [(list(tokens), second) for job in await jobs_of(models, **body) for tokens, second in unpack(job.passages)]


def expected(tokenizer, inputs, length):
    backend = tokenizers.Tokenizer.from_str(tokenizer.vocabulary.tokenizer_json)
    backend.enable_truncation(length, strategy="longest_first")
    backend.no_padding()
    return [(it.ids, sum(it.type_ids)) for it in backend.encode_batch(inputs)]


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("length", [CONTEXT, CONTEXT - 1])
async def test_texts_and_pairs_are_cut_as_the_tokenizer_cuts_them(bert, family, length):
    tokenizer = bert if family == "bert" else with_processor(bert, RobertaProcessing(("[SEP]", 102), ("[CLS]", 101)))
    models, texts = models_with(tokenizer), [" ".join("abcdefghijklmnopqrstuvwxyz"[:count]) for count in range(15)]
    cut = {"truncate_prompt_tokens": length}
    long = [*texts, "mill " * 40, "Привет [SEP] 世界"]
    assert await passages_of(models, input=long, **cut) == expected(tokenizer, long, length)
    for query in texts:
        pairs = [(query, text) for text in texts]
        assert await passages_of(models, query=query, documents=texts, **cut) == expected(tokenizer, pairs, length)


async def test_a_vast_text_is_cut_or_refused_without_being_tokenized_whole(bert):
    models, texts = models_with(bert), ["one", "water mill " * WINDOW, "two"]
    assert await passages_of(models, input=texts, truncate=True) == expected(bert, [it[:999] for it in texts], CONTEXT)
    with pytest.raises(ApiError, match=r"input\[1\] has at least \d{5};"):
        await jobs_of(models, input=texts)


async def test_a_prompt_is_chosen_by_name(bert):
    models = models_with(bert, prompts={"query": "query: ", "document": "text: "}, default_prompt="document")
    assert await passages_of(models, input="mill") == expected(bert, ["text: mill"], CONTEXT)
    assert await passages_of(models, input="mill", prompt_name="query") == expected(bert, ["query: mill"], CONTEXT)
    with pytest.raises(ApiError, match="has only query, document"):
        await jobs_of(models, input="mill", prompt_name="title")


async def test_a_large_request_is_cut_into_compact_jobs(bert):
    texts = ["a"] * 600 + list(short_texts(1400))
    jobs = [decode(encode(job), Job) for job in await jobs_of(models_with(bert, 64), input=texts)]
    assert [(list(tokens), 0) for job in jobs for tokens, _ in unpack(job.passages)] == expected(bert, texts, 64)
    counts = [len(job.passages.lengths) for job in jobs]
    assert [job.options["first"] for job in jobs] == [sum(counts[:at]) for at in range(len(jobs))]
    assert max(counts) == JOB_PASSAGES and len(jobs) < 10
    assert all(len(job.passages.tokens) == 2 * job.size <= 2 * JOB_TOKENS for job in jobs)
    assert unpack(pack([((1, 250_000), 1), ((7,), 0)])) == [((1, 250_000), 1), ((7,), 0)]


async def test_token_ids_count_as_the_models_only_where_that_is_certain(bert):
    models, whole = models_with(bert), bert.encode("water mill")
    assert await passages_of(models, input=whole) == [(whole, 0)]
    assert await passages_of(models, input=[whole[1:-1]], add_special_tokens=True) == [(whole, 0)]
    assert await passages_of(models, input=[whole[1:-1]], add_special_tokens=False) == [(whole[1:-1], 0)]
    assert await passages_of(models, input=whole, truncate_prompt_tokens=3) == [(bert.encode("water"), 0)]
    for doubtful in (models, models_with(with_processor(bert, None))):
        with pytest.raises(ApiError, match="check_embedding_ctx_length=False"):
            await jobs_of(doubtful, model="e", input=[whole[1:-1]])


async def test_ids_for_one_of_openais_models_are_read_with_its_tokenizer(bert, monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)}
    vocabularies = {"cl100k_base": tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})}
    monkeypatch.setattr(tiktoken, "get_encoding", vocabularies.get)
    models, body = models_with(bert), {"model": "text-embedding-ada-002", "input": [list("Мельница".encode())]}
    assert await passages_of(models, **body) == expected(bert, ["Мельница"], CONTEXT)
    with pytest.raises(ApiError, match=r"input\[0\] has an id that cl100k_base lacks"):
        await jobs_of(models, **body | {"input": [999]})

    def offline(_):
        raise ConnectionError

    monkeypatch.setattr(tiktoken, "get_encoding", offline)
    with pytest.raises(ApiError, match="could not get the vocabulary"):
        await jobs_of(models, **body)


def worker(model, task="embedding", **fields):
    return Member(id=model, service="worker", name=model, model=model, tasks={task: 1}, **fields)


async def test_a_chat_that_names_no_model_gets_a_running_text_model_though_the_default_embeds(bert):
    common = {"kinds": {"e": "embedding", "gone": "text", "talker": "text"}, "default": "e"}
    assert (await models_with(bert, members=[worker("talker", "chat")], **common).model("auto")).card.model == "talker"
    with pytest.raises(ApiError, match="e is an embedding model"):
        await models_with(bert, **common).model("auto")


def test_two_kinds_of_model_cannot_share_a_name():
    for clash in ({"model": "m", "embedding_model": "m"}, {"served_model_name": "m", "rerank_model": "m"}):
        with pytest.raises(ValueError, match="both be served as m"):
            WorkerSettings(**clash)
    assert WorkerSettings(model="m", embedding_model="m", served_model_name="chat").other_models == {"embedding": "m"}
    assert not WorkerSettings(model="m", embedding_model="m", tasks="embedding").model_tasks


async def test_no_embedding_model_is_picked_by_chance(bert):
    kinds = {"old": "embedding", "new": "embedding"}
    assert (await models_with(bert, kinds=kinds, members=[worker("old")]).card(None, "embedding")).model == "old"
    for members in ([], [worker("old"), worker("new")]):
        with pytest.raises(ApiError, match="name one: new, old"):
            await jobs_of(models_with(bert, kinds=kinds, members=members), input=["mill"])
    with pytest.raises(ApiError, match="still loading"):
        await jobs_of(models_with(bert, kinds={}, members=[worker("new", "chat", ready=False)]), input=["mill"])
    with pytest.raises(ApiError, match="--embedding-model"):
        await jobs_of(models_with(bert, kinds={"chatty": "text"}, members=[worker("chatty", "chat")]), input=["mill"])


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"input": "Hello"}, "speech"),
        ({"input": "Hello", "model": "tts-1"}, "speech"),
        ({"input": ["Hello"]}, "embedding"),
        ({"input": "Hello", "dimensions": 4}, "embedding"),
        ({"input": "Hello" * 999, "model": "e"}, "embedding"),
        ({"input": "Hello", "model": "text-embedding-3-small"}, "embedding"),
    ],
)
def test_a_submitted_input_is_spoken_unless_something_says_to_embed_it(body, kind):
    assert parse(json.dumps(body).encode(), embedders=["e"]).kind == kind


@pytest.mark.parametrize(
    "field", [{"output_dimension": 8}, {"output_dtype": "int8"}, {"instruction": "x"}, {"truncation_direction": "left"}]
)
def test_another_servers_field_that_would_change_the_vectors_is_refused(field):
    with pytest.raises(ApiError, match=f"{min(field)} is not supported"):
        parse(json.dumps({"input": ["mill"]} | field).encode())
