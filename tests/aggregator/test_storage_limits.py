"""Large answers, a Redis that takes only small writes, and a Redis that is full, as clients see them."""

import asyncio

import httpx
import pytest

from headrace import ApiError, AsyncClient, Client
from headrace.broker import Broker
from headrace.messages import Vocabulary
from headrace.service import CannotStart
from headrace.settings.worker import WorkerSettings
from headrace.tokenizer import Tokenizer
from headrace_worker.main import Worker
from rig.batching import Api, graph_row, ids_of, row, toy_row
from rig.deployment import read
from rig.scripted import ScriptedEngine
from rig.stack import PATIENCE, wait_for
from rig.toy import MODEL

MIB = 1 << 20
SMALL = graph_row(0)["body"]["prompt"]
# Its answer has 100 paths of 400 nodes, about 320 KB.
_EDGES = [f"{at} -> {at + 1}, weight 1" for at in range(1000, 1400)]
_EDGES += [f"{at} -> {at + 2}, weight 3" for at in range(1000, 1290, 10)]
LARGE = f"Directed edges: {'; '.join(_EDGES)}. Find the top 100 shortest paths from 1000 to 1400."


@pytest.fixture
def graphs(deploy, stack):
    """Starts a deployment with a graph worker. Takes a Redis, the bound on answers, and the aggregator's settings."""

    def start(redis=None, bound=64 * MIB, **settings):
        deployment = deploy(redis, aggregators=0, data_dir=stack.directory)
        stack.worker(tasks="graph", max_answer_bytes=bound)
        deployment.aggregator = stack.aggregator(data_dir=stack.directory, max_answer_bytes=bound, **settings)
        deployment.gateway.ready()
        return deployment

    return start


@pytest.mark.parametrize("limit", ["--max-answer-bytes", "proto-max-bulk-len"])
def test_too_large_an_answer_fails_alone_in_a_request_and_in_a_batch(graphs, stack, limit):
    redis = stack.redis(**{limit: MIB} if limit == "proto-max-bulk-len" else {})
    deployment = graphs(redis, MIB if limit == "--max-answer-bytes" else 64 * MIB)
    client = deployment.client
    ids = [client.submit(prompt, n=n) for prompt, n in [(SMALL, 2), (LARGE, 8), (LARGE, 2)]]
    assert [deployment.wait(id).status for id in ids] == ["completed", "failed", "completed"]
    assert all(limit in choice.error for choice in deployment.wait(ids[1]).choices)
    with pytest.raises(ApiError, match=limit):
        read(client.stream(ids[1]))

    with Api(deployment.gateway.url) as api:
        rows = [graph_row(0), row("large", prompt=LARGE, n=8), row("fits", prompt=LARGE, n=2), graph_row(1)]
        output, errors = api.results(api.start(rows))
    assert (ids_of(output), ids_of(errors)) == (["graph-0", "fits", "graph-1"], ["large"])
    assert limit in errors[0]["error"]["message"]


def test_a_large_row_leaves_redis_without_waiting_for_the_rest_of_its_slice(graphs):
    deployment = graphs()
    deployment.worker(hold=0).ready()
    with Api(deployment.gateway.url) as api:
        api.start([row("large", prompt=LARGE), toy_row(0)])
        wait_for(lambda: deployment.keys("parts:*"), "the row to be stored")
    assert deployment.keys("open:*") and not deployment.keys("finished:*")


def test_a_stream_fetches_the_results_that_are_too_large_to_be_sent_to_it(deploy, stack):
    deployment = deploy(aggregators=0, keep_alive_seconds=3600)  # so that only the notice can bring the text
    body = {"prompt": LARGE, "stream": True}
    with httpx.stream("POST", f"{deployment.gateway.ready().url}/v1/completions", json=body, timeout=PATIENCE) as reply:
        stack.worker(tasks="graph")
        assert len(next(line for line in reply.iter_lines() if line.startswith("data:"))) > 262_144


def test_a_prompt_that_redis_will_never_take_gets_413_also_as_a_row(graphs, stack):
    deployment = graphs(stack.redis(proto_max_bulk_len=MIB))
    deployment.worker().ready()
    long = {"prompt": ["x" * 600] * 2000, "model": MODEL, "echo": True}  # the request's one record has every echo
    with pytest.raises(ApiError, match="proto-max-bulk-len") as caught:
        deployment.client.submit(long["prompt"], extra=long)
    assert (caught.value.status, caught.value.code) == (413, "body_too_large")
    with Api(deployment.gateway.url) as api:
        output, [error] = api.results(api.start([graph_row(0), row("long", **long), graph_row(1)]))
    assert ids_of(output) == ["graph-0", "graph-1"] and error["response"]["status_code"] == 413


async def test_a_worker_whose_tokenizer_redis_will_never_take_says_so(needs_redis, stack):
    settings, engine = WorkerSettings(redis_url=stack.redis(proto_max_bulk_len=MIB).url), ScriptedEngine()
    engine.tokenizer = Tokenizer(Vocabulary(tokenizer_json=engine.tokenizer.vocabulary.tokenizer_json + " " * 2 * MIB))
    broker = Broker(settings)
    with pytest.raises(CannotStart, match="proto-max-bulk-len"):
        await asyncio.wait_for(Worker(settings, broker, lambda _: engine).run(), PATIENCE)
    await broker.close()


def test_a_full_redis_is_relieved_and_every_reply_stays_the_same(graphs, stack):
    deployment = graphs()
    client, url = deployment.client, deployment.gateway.url
    bodies = [{"request_id": f"r{number}", "prompt": LARGE, "n": 4} for number in range(6)]

    def replies():
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
            again = [http.post(path, json=body) for body in bodies for path in ("/v1/completions", "/v1/requests")]
            paths = ["", "?limit=2", "/r0", "/r0?wait=5", "/r0/events", "/r0/timeline"]
            reads = [http.get(f"/v1/requests{path}") for path in paths]
            others = [http.post("/v1/requests/r0/abort"), http.post("/v1/requests", json=bodies[0] | {"n": 1})]
        return [(reply.status_code, reply.text) for reply in again + reads + others]

    before = replies()
    with deployment.redis.client() as redis:
        redis.config_set("maxmemory", 1)
        wait_for(lambda: not deployment.keys("request:*"), "all to be moved")
        deployment.aggregator.kill()
        assert replies() == before
        assert client.delete("r5") and not client.delete("r5")
        redis.config_set("maxmemory", 0)
    deployment.redis.restart().ready()
    assert [it.id for it in client.requests()] == ["r4", "r3", "r2", "r1", "r0"] and client.get("r4").finished

    stranger = stack.gateway(data_dir=stack.directory / "elsewhere").ready()
    with Client(stranger.url, retry_seconds=0) as lost, pytest.raises(ApiError, match="same --files-url") as caught:
        lost.get("r0")
    assert (caught.value.status, caught.value.code) == (503, "file_store_failed")

    stack.aggregator(data_dir=stack.directory, retention_seconds=0.01)
    wait_for(lambda: not [*client.requests(), *stack.directory.glob("files/content/*")], "all to expire")


def test_only_its_tenant_deletes_a_request_and_only_once_it_has_finished(deploy):
    deployment = deploy(api_keys=f"one:{'a' * 16}", operator_keys=f"two:{'b' * 16}")
    url = deployment.gateway.ready().url
    with Client(url, api_key="a" * 16) as owner, Client(url, api_key="b" * 16) as operator:
        owner.submit(SMALL, request_id="mine")
        with pytest.raises(ApiError, match="abort it") as caught:
            owner.delete("mine")
        assert (caught.value.status, caught.value.code) == (409, "request_not_finished")
        owner.abort("mine")
        owner.wait("mine", PATIENCE)
        assert not operator.delete("mine") and owner.delete("mine")
        assert not deployment.keys("request:*") + deployment.keys("list:*") + deployment.keys("cancel:*")

    async def again():
        async with AsyncClient(url, api_key="a" * 16) as owner:
            await owner.submit(SMALL, request_id="mine", n=2)
            await owner.abort("mine")
            return [await owner.delete("mine") for _ in range(2)]

    assert asyncio.run(again()) == [True, False]
