"""The Batch API, through the openai package."""

import codecs
import json
import subprocess

import openai
import pytest
from openai.types import Batch, Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from rig.batching import graph_row, ids_of, jsonl, row, solves, text_of, toy_row
from rig.stack import HEADRACE, clean_environment, wait_for
from rig.toy import BRIEF, MODEL, TOY, toy_text

CHAT = "/v1/chat/completions"
QUESTION = "Which is a fruit?\nA. Stone\nB. Apple\nAnswer:"


def test_every_row_gets_its_own_answer_in_order_and_nothing_stays_behind(shared, api):
    rows = [toy_row(number) if number % 50 == 0 else graph_row(number) for number in range(700)]
    id = api.start(rows, metadata={"job": "nightly"})
    output, errors = api.results(id)
    assert (ids_of(output), errors) == (ids_of(rows), [])
    for line in output:
        assert solves(line) if "graph" in line["custom_id"] else text_of(line) == toy_text(line["custom_id"])
    assert len({line["id"] for line in output}) == len({line["response"]["request_id"] for line in output}) == 700

    batch = Batch.model_validate(api.batches.with_raw_response.retrieve(id).http_response.json())
    assert (batch.status, batch.error_file_id, batch.metadata) == ("completed", None, {"job": "nightly"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.usage.output_tokens == 14 * 40
    assert api.files.retrieve(batch.output_file_id).purpose == "batch_output"
    assert list(shared.deployment.client.requests()) == []
    own = id.removeprefix("batch_")
    left = [f"arq:job:forget_batch:{id}", f"batch:{id}"]
    wait_for(lambda: shared.deployment.keys(f"*{own}*") == left, "the batch's rows to leave Redis")
    assert not (shared.files / "parts" / id).exists()


def test_a_row_is_answered_as_the_gateway_answers_its_body(api):
    messages = [{"role": "user", "content": "Hello"}]
    bodies = [
        (CHAT, {"messages": messages, "max_tokens": 5, "n": 2, "logprobs": True, "top_logprobs": 1}),
        (CHAT, {"model": "auto", "messages": messages, "max_tokens": 5, "guided_choice": ["a", "b"]}),
        ("/v1/completions", {"model": MODEL, "prompt": ["one", "two"], "echo": True, "logprobs": 0}),
        ("/v1/completions", {"prompt": [QUESTION, graph_row(1)["body"]["prompt"]], "samples": 3, "max_tokens": 4}),
        ("/v1/completions", {"model": "auto", "task": "infobench", "prompt": "Why?", "max_tokens": 9, "refine": False}),
    ]
    output, errors = api.results(api.start([row(str(n), url, **body) for n, (url, body) in enumerate(bodies)]))
    assert errors == []
    for line, (url, body) in zip(output, bodies, strict=True):
        direct, found = api.post(url.removeprefix("/v1"), body=body, cast_to=object), line["response"]["body"]
        assert found | {"id": "", "created": 0} == direct | {"id": "", "created": 0}
    ChatCompletion.model_validate(output[0]["response"]["body"])
    Completion.model_validate(output[4]["response"]["body"])


def test_a_row_may_leave_out_v1_and_cut_an_emoji_and_a_missed_schema_is_told(api):
    chat = {"messages": [{"role": "user", "content": "cut \ud83d"}], "max_tokens": 2}
    missing = row("b", "/completions", prompt=BRIEF, guided_json={}, **TOY)
    output, errors = api.results(api.start([{"custom_id": "a", "body": chat}, missing], endpoint="/chat/completions"))
    first, second = (line["response"]["body"]["choices"][0] for line in output)
    assert (errors, first["finish_reason"], second["finish_reason"]) == ([], "length", "error")
    assert "does not fit its schema" in second["error"]
    with pytest.raises(openai.BadRequestError, match="must be one of /v1/completions, /v1/chat/completions"):
        api.start([missing], endpoint="/moderations")


def test_a_bad_row_goes_to_the_error_file_with_its_line_and_cause_and_the_rest_finish(api):
    bad = [
        (b'{"custom_id": "cut", "body": {', None, "invalid_json_line", "not a JSON object"),
        (b'["a list"]', None, "invalid_json_line", "got `array`"),
        (b'{"custom_id": "caf\xe9"}', None, "invalid_json_line", "UTF-8"),
        (row("nan", prompt="x", seed=float("nan")), "nan", "invalid_json_line", "not a JSON object"),
        ({"body": {}}, None, "missing_required_parameter", "needs a custom_id"),
        (row(7, prompt="x"), None, "invalid_value", "custom_id is 7"),
        (graph_row(0), None, "duplicate_custom_id", "'graph-0'"),
        ({"custom_id": "bare"}, "bare", "missing_required_parameter", "needs a body"),
        (row("url", "/v1/moderations", input="x"), "url", "invalid_url", "/v1/moderations"),
        (graph_row(5) | {"method": "GET"}, "graph-5", "invalid_value", "must be POST"),
        (toy_row(1, temperature=9), "toy-1", "invalid_value", "temperature is 9"),
        (toy_row(2, model="absent"), "toy-2", "model_not_found", "'absent'"),
        (row("long", model=MODEL, prompt="x" * 9000), "long", "context_length_exceeded", "maximum context length"),
        (row("vast", prompt="x" * 2_500_000), "vast", "body_too_large", "the limit is 100000"),
        (row("prose", task="graph", prompt="Hello"), "prose", "prompt_not_understood", "cannot take"),
    ]
    lines = [graph_row(0), b"", *(it[0] for it in bad), b"  ", graph_row(1)]
    id = api.start(codecs.BOM_UTF8 + jsonl(lines).replace(b"\n", b"\r\n").rstrip())
    output, errors = api.results(id)
    assert (api.ended(id).status, ids_of(output)) == ("completed", ["graph-0", "graph-1"])
    for number, (line, (_, custom_id, code, words)) in enumerate(zip(errors, bad, strict=True), 3):
        assert (line["custom_id"], line["error"]["line"], line["error"]["code"]) == (custom_id, number, code)
        assert words in line["error"]["message"]
        assert line["response"]["status_code"] >= 400


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [(b"\n \n", "empty_file", "no rows"), (json.dumps(graph_row(0)).encode("utf-16"), "invalid_file_format", "UTF-16")],
)
def test_a_file_of_which_no_row_can_run_fails_the_batch(api, content, code, words):
    batch = api.ended(api.start(content))
    assert (batch.status, batch.errors.data[0].code, batch.output_file_id) == ("failed", code, None)
    assert words in batch.errors.data[0].message


def test_slow_rows_hold_up_neither_the_rest_nor_their_way_out_of_redis(shared, api):
    shared.worker.gate.hold(3)
    rows = [toy_row(number, priority="high") if number % 200 == 0 else graph_row(number) for number in range(1600)]
    id = api.start(rows)
    batch = api.completed(id, 1592)
    assert (batch.status, batch.request_counts.completed, batch.request_counts.total) == ("in_progress", 1592, 1600)
    assert [lane.split(":")[2] for lane in shared.deployment.keys("lane:*")] == ["low"]

    def stored() -> int:
        return shared.deployment.ask_broker(lambda broker: broker.batch_store.batch(id)).progress.stored

    wait_for(lambda: stored() >= 1592 - 1024, "finished rows to be stored")
    shared.worker.gate.open()
    assert ids_of(api.results(id)[0]) == ids_of(rows)


@pytest.mark.parametrize("how", ["api", "command"])
def test_cancelling_keeps_what_is_done_and_accounts_for_the_rest(shared, api, how):
    shared.worker.gate.hold(3)
    rows = [*map(graph_row, range(20)), *map(toy_row, range(900)), b"broken"]
    id = api.start(rows)
    api.completed(id, 20)
    if how == "api":
        assert api.batches.cancel(id).status == "cancelling"
    else:
        command, env = [*HEADRACE, "abort", id, "--url", api.url], clean_environment(HEADRACE_API_KEY=api.api_key)
        assert subprocess.check_output(command, env=env, text=True) == f"{id} aborted\n"
    output, errors = api.results(id)
    assert ids_of(output + errors) == [*ids_of(rows[:-1]), None]
    assert [line["error"]["code"] for line in errors] == ["batch_cancelled"] * 900 + ["invalid_json_line"]
    assert api.batches.cancel(id).status == "cancelled"
    assert api.ended(id).stopped_rows == 900
    assert shared.deployment.keys("lane:*") == []


def test_rows_end_with_their_own_deadline_or_with_the_batch_s_window(shared, api):
    shared.worker.gate.hold(3)
    late = api.start([toy_row(0, deadline_seconds=0.01)])
    expiring = api.start(map(toy_row, range(3)), completion_window="1s")
    assert [line["error"]["code"] for line in api.results(late)[1]] == ["deadline_exceeded"]
    assert [line["error"]["code"] for line in api.results(expiring)[1]] == ["batch_expired"] * 3
    assert (api.ended(late).status, api.ended(expiring).status) == ("completed", "expired")
    with pytest.raises(openai.ConflictError, match="has expired"):
        api.batches.cancel(expiring)


def test_each_row_has_its_own_seed_and_a_batch_s_seed_fixes_them_all(shared, api):
    def seeds(**body) -> set[int]:
        before = len(shared.worker.gate.passed())
        api.ended(api.start([toy_row(0), toy_row(1), toy_row(2, seed=5)], extra_body=body))
        return {token.seed for token in shared.worker.gate.passed()[before:]}

    fixed = seeds(seed=1)
    assert len(fixed) == 3
    assert (seeds(seed=1), seeds() & fixed) == (fixed, {5})


def test_the_same_idempotency_key_gives_the_same_batch(api):
    file, key = api.upload([graph_row(0)]), {"Idempotency-Key": "nightly"}
    id = api.start(file, extra_headers=key)
    api.files.delete(file)
    assert api.start(file, extra_headers=key) == id
    with pytest.raises(openai.ConflictError):
        api.start(file, completion_window="1h", extra_headers=key)
    assert solves(api.results(id)[0][0])


def test_batches_are_listed_newest_first_and_only_to_their_tenant(shared, api):
    stranger = shared.stranger
    file = stranger.upload([graph_row(0)])
    ids = [stranger.start(file) for _ in range(3)]
    assert [batch.id for batch in stranger.batches.list(limit=2)] == ids[::-1]
    assert not set(ids) & {batch.id for batch in api.batches.list()}
    output = stranger.ended(ids[0]).output_file_id
    for reach, id in [(api.batches.retrieve, ids[0]), (api.batches.cancel, ids[0]), (api.start, file)]:
        with pytest.raises(openai.NotFoundError):
            reach(id)
    for reach in (api.files.retrieve, api.files.content, api.files.delete):
        with pytest.raises(openai.NotFoundError):
            reach(output)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"endpoint": "/v1/moderations"}, "endpoint"),
        ({"completion_window": "tomorrow"}, "completion_window"),
        ({"completion_window": "366d"}, "completion_window"),
        ({"metadata": {"key": "x" * 513}}, "metadata"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 10**9}}, "output_expires_after.seconds"),
    ],
)
def test_a_bad_field_is_refused_by_name(api, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.start([graph_row(0)], **options)
    assert refusal.value.param == param


def test_responses_are_an_endpoint(api):
    bodies = {"own": {"input": "Hello", "max_output_tokens": 5}, "later": {"previous_response_id": "resp_1"}}
    rows = [{"custom_id": id, "body": body} for id, body in bodies.items()]
    file = api.files.create(file=jsonl(rows), purpose="batch")
    id = api.batches.create(input_file_id=file.id, endpoint="/v1/responses", completion_window="24h").id
    [output], [error] = api.results(id)
    response = Response.model_validate(output["response"]["body"])
    assert (response.output_text, response.store) == (api.responses.create(**bodies["own"]).output_text, False)
    assert (error["custom_id"], error["error"]["param"]) == ("later", "previous_response_id")
