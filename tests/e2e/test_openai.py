"""The official `openai` package against the whole stack and a real model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import openai
import pydantic
import pytest

from rig.stack import MODEL, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the package calls the completions route

HELLO = [{"role": "user", "content": "Say hello."}]
STORY = {"model": MODEL, "prompt": "Once upon a time", "temperature": 0, "max_tokens": 24}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]},
    },
}


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served.url, trust_env=False, timeout=120) as http:
        yield http


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def streamed(client, **body):
    return [chunk.choices[0].text for chunk in client.completions.create(**body, stream=True)]


def test_a_chat_streams_what_it_returns_whole(client):
    assert [model.id for model in client.models.list()] == [MODEL]
    body = {
        "model": MODEL,
        "messages": HELLO,
        "seed": 3,
        "max_completion_tokens": 16,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = client.chat.completions.create(**body)
    *chunks, last = client.chat.completions.create(**body, stream=True, stream_options={"include_usage": True})
    [choice], pieces = whole.choices, [chunk.choices[0] for chunk in chunks]

    assert pieces[0].delta.role == "assistant" and len({chunk.id for chunk in [*chunks, last]}) == 1
    assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content != ""
    assert [it for piece in pieces if piece.logprobs for it in piece.logprobs.content] == choice.logprobs.content
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage.completion_tokens) == ([], len(choice.logprobs.content))


def test_a_stop_string_across_tokens_is_never_streamed(client):
    pieces = streamed(client, **STORY)
    text = "".join(pieces)
    at = next(at for at in range(4, len(pieces)) if len(pieces[at]) > 2 and len(pieces[at + 1]) > 2)
    stop = pieces[at][-2:] + pieces[at + 1][:-1]  # from inside one token to inside the next
    [choice] = client.completions.create(**STORY, stop=["never said", stop]).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert "".join(streamed(client, **STORY, stop=stop)) == choice.text


def test_a_character_across_tokens_is_never_broken(client):
    text = "🦩 ѣ 龘"
    body = STORY | {"logprobs": 0, "extra_body": {"guided_choice": [text]}}
    assert "".join(streamed(client, **body)) == text
    assert any(token.startswith("bytes:") for token in client.completions.create(**body).choices[0].logprobs.tokens)


def test_seeded_choices_differ_repeat_and_each_end(client):
    body = STORY | {"temperature": 1, "seed": 7, "n": 3, "max_tokens": 10}
    texts, ends = ["", "", ""], []
    for chunk in client.completions.create(**body, stream=True):
        [choice] = chunk.choices
        texts[choice.index] += choice.text
        ends += [choice.index] * bool(choice.finish_reason)
    assert texts == [choice.text for choice in client.completions.create(**body).choices]
    assert (len(set(texts)), sorted(ends)) == (3, [0, 1, 2])


def test_prompt_logprobs_are_the_same_warm_and_cold(client, http):
    tokens = http.post("/tokenize", json={"prompt": "A heron stood in the millrace. " * 8}).json()["tokens"]
    body = {"model": MODEL, "prompt": [tokens], "max_tokens": 1, "temperature": 0}
    cold = client.completions.create(**body, echo=True, logprobs=1).choices[0].logprobs
    assert client.completions.create(**body).usage.prompt_tokens_details.cached_tokens > 0
    assert client.completions.create(**body, echo=True, logprobs=1).choices[0].logprobs == cold
    assert len(cold.tokens) == len(tokens) + 1
    for token, logprob, top in list(zip(cold.tokens, cold.token_logprobs, cold.top_logprobs, strict=True))[1:]:
        assert top[token] == logprob


def test_parse_returns_the_model(client):
    reply = client.chat.completions.parse(model=MODEL, messages=HELLO, response_format=Verdict, seed=1, max_tokens=60)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_a_constraint_holds_under_speculation(client):
    # The prompt offers guesses that the pattern forbids after their first tokens.
    body = STORY | {"prompt": "red green blue black. red green blue black. red", "max_tokens": 40}
    pattern = r"( green blue \d\. red){3}"
    plain, guessed = (
        client.completions.create(**body, extra_body={"guided_regex": pattern, "speculate": speculate}).choices[0].text
        for speculate in (False, True)
    )
    assert re.fullmatch(pattern, guessed) and guessed == plain


def test_a_tool_is_called_and_its_result_is_taken(client):
    body = {"model": MODEL, "tools": [WEATHER], "temperature": 0, "max_tokens": 60, "parallel_tool_calls": False}
    messages = [{"role": "user", "content": "How is the weather in Oslo?"}]
    [choice] = client.chat.completions.create(**body, messages=messages, tool_choice="required").choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "Lima"})

    with client.chat.completions.stream(**body, messages=messages, tool_choice="required") as stream:
        [again] = stream.get_final_completion().choices[0].message.tool_calls
    assert again.function.arguments == call.function.arguments

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain, 4 degrees."}]
    reply = client.chat.completions.create(**body | {"max_tokens": 8}, messages=messages, tool_choice="none")
    assert reply.choices[0].message.content


def test_errors_are_the_packages_own_and_harm_nobody(client):
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(streamed, client, **STORY)
        for fields in ({"prompt": ""}, {"prompt": [10**6]}, {"temperature": 3}):
            with pytest.raises(openai.BadRequestError) as refused:
                client.completions.create(**STORY | fields)
            assert [refused.value.param] == list(fields)
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            client.completions.create(**STORY | {"prompt": "word " * 9000})
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(model="gpt-4o", messages=HELLO)
        client.completions.create(**STORY | {"max_tokens": 1}, extra_body={"request_id": "taken"})
        with pytest.raises(openai.ConflictError):
            client.completions.create(**STORY, extra_body={"request_id": "taken"})
    assert bystander.result() == streamed(client, **STORY)


@pytest.mark.parametrize("words", [1, 3000], ids=["in decode", "in prefill"])
def test_hanging_up_frees_the_work(client, http, words):
    body = STORY | {"prompt": "word " * words, "max_tokens": 4000, "extra_body": {"ignore_eos": True}}

    def outcome():
        return http.get(f"/v1/requests/{stream.response.headers['x-request-id']}").json()

    with client.completions.create(**body, stream=True) as stream:
        if words == 1:
            next(stream)
        wait_for(lambda: outcome()["status"] == "running", "the job to start")
    wait_for(lambda: outcome()["status"] == "aborted", "the abort")
    wait_for(lambda: not any(it["figures"]["jobs"] for it in http.get("/v1/status").json()["workers"]), "idle workers")
