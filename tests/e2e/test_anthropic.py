"""The official `anthropic` package, with only its base URL changed, against the whole stack and a real model."""

from typing import Literal

import anthropic
import pydantic
import pytest

BODY = {"model": "claude-sonnet-5", "max_tokens": 60, "extra_body": {"temperature": 0}}


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


@pytest.fixture(scope="module")
def client(served):
    with anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0) as client:
        yield client


def test_a_streamed_tool_loop_finds_its_last_turn_in_the_cache(client):
    asked = []

    @anthropic.beta_tool
    def weather(city: Literal["Oslo", "Lima"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return "Snow."

    question = [{"role": "user", "content": "What is the weather in Oslo?"}]
    runner = client.beta.messages.tool_runner(
        **BODY, messages=question, tools=[weather], tool_choice={"type": "any"}, stream=True, max_iterations=2
    )
    turns = []
    for stream in runner:
        turns.append(stream.get_final_message())
        # So small a model calls a tool only if it must.
        runner.set_messages_params(lambda params: {**params, "tool_choice": {"type": "auto"}})
    first, second = turns
    assert (first.stop_reason, first.content[0].input) == ("tool_use", {"city": asked[0]})
    assert second.content
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.cache_read_input_tokens


def test_a_structured_reply_parses_whole_and_streamed(client):
    body = BODY | {"messages": [{"role": "user", "content": "I won! How do I feel?"}], "output_format": Verdict}
    whole = client.messages.parse(**body).parsed_output
    with client.messages.stream(**body) as stream:
        assert isinstance(whole, Verdict) and stream.get_final_message().parsed_output == whole


def test_a_reply_goes_on_from_the_last_message_to_the_stop_sequence_that_it_names(client):
    begun = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3,"}]
    body = BODY | {"messages": begun, "stop_sequences": ["9", ", 6"]}
    with client.messages.stream(**body) as stream:
        for reply in client.messages.create(**body), stream.get_final_message():
            assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" 4, 5", "stop_sequence", ", 6")
    counted = client.messages.count_tokens(model=BODY["model"], messages=begun).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
