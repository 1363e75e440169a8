"""Which request a row becomes."""

import json
import re

import pytest

from headrace.client.bulk.bodies import CHAT, COMPLETIONS, Request, RequestBuilder
from headrace.client.bulk.template import RowError
from headrace.tables.errors import InputError

TABLE = "id,Review Text,Why? (1-5),note\n007, {id} was good ,3,\n"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def request_for(load):
    def request_for(content: object, *flags: str) -> Request:
        table, options = load(
            *(("a.csv", content) if isinstance(content, str) else ("a.json", json.dumps(content))), *flags
        )
        return RequestBuilder(table, options).build(next(table.rows()))

    return request_for


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{id}: {Review Text}", "007: {id} was good"),
        ("{ review_text }|{note}|{Why? (1-5)}", "{id} was good||3"),
        ('{id} as {"a": {"b": 1}}', '007 as {"a": {"b": 1}}'),
        ('{id} as {{"a": {{"b": {id}}}}}', '007 as {"a": {"b": 007}}'),
        ('{"id": "{id}"}', '{"id": "007"}'),
        ("{{id}} {{{id}}} {} {yes|no} } {", "{id} {007} {} {yes|no} } {"),
    ],
)
def test_a_template_makes_a_chat_at_temperature_zero(request_for, template: str, prompt: str) -> None:
    body = {"task": "chat", "temperature": 0, "messages": [{"role": "user", "content": prompt}]}
    assert request_for(TABLE, "--template", template) == (CHAT, body | {"reasoning_effort": "none"})


@pytest.mark.parametrize(
    ("content", "template", "cause"),
    [
        (TABLE, "{reveiw text}", "did you mean {Review Text}?"),
        (TABLE, "{id} {Why? (1-6)}", "did you mean {Why? (1-5)}?"),
        (TABLE, "{id} {label}", "write {{label}}. The columns: id, Review Text"),
        (TABLE, "Classify: {{id}}", "names no column"),
        (TABLE, "{yes|no}", "names none of its columns"),
        ("text,text\na,b\n", "{text}", "write {text_1} or {text_2}"),
        ("Survey\nid;body\n1;a\n2;b\n", None, "no column prompt or messages, only: id, body"),
        ("Name a fruit\nName a tree\n", None, "give --no-header"),
    ],
)
def test_a_column_that_is_not_there_is_named(request_for, content: str, template: str | None, cause: str) -> None:
    with pytest.raises(InputError, match=re.escape(cause)):
        request_for(content, *(["--template", template] if template else []))


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (TABLE, ["--template", "Classify: {note}"], "nothing in note"),
        ("id,prompt\n1, \n", [], "no prompt"),
        ("messages\nhello\n", [], "messages are not JSON"),
        ([{"url": "/v1/embeddings", "body": {}}], [], "/v1/embeddings"),
    ],
)
def test_a_row_with_nothing_to_ask_fails_alone(request_for, content: object, flags: list[str], cause: str) -> None:
    with pytest.raises(RowError, match=cause):
        request_for(content, *flags)


def test_only_an_objects_own_settings_reach_its_request(request_for) -> None:
    row = {"Prompt": "Hello", "max_tokens": 5.0, "seed": float("nan"), "task": "gsm8k", "priority": "high", "id": 1}
    assert json.dumps(request_for([row])[1]) == json.dumps({"max_tokens": 5, "prompt": "Hello"})
    assert request_for("prompt,model,temperature\nHello,Civic,23\n") == (COMPLETIONS, {"prompt": "Hello"})
    assert request_for([{"messages": HELLO}]) == (CHAT, {"messages": HELLO, "reasoning_effort": "none"})


def test_a_model_thinks_if_a_row_or_a_flag_asks(request_for) -> None:
    assert request_for([{"messages": HELLO, "reasoning_effort": "low"}])[1]["reasoning_effort"] == "low"
    assert request_for([{"messages": HELLO}], "--reasoning-effort", "high")[1]["reasoning_effort"] == "high"


def test_a_number_given_as_text_is_a_number_where_a_setting_takes_one(request_for) -> None:
    row = {"prompt": "7", "max_tokens": "5", "temperature": " 0.5", "refine": "False", "stop": "5", "seed": "any"}
    assert request_for([row])[1] == row | {"max_tokens": 5, "temperature": 0.5, "refine": False}


def test_flags_win_over_a_rows_own_settings(request_for) -> None:
    body = {"model": "gpt-4o", "messages": HELLO, "max_completion_tokens": 9, "response_format": {}, "n": 2}
    flags = ["--model", "m", "--max-tokens", "3", "--choices", "yes, no"]
    assert request_for([{"custom_id": "a", "url": CHAT, "body": body}], *flags)[1] == {
        "model": "m",
        "messages": HELLO,
        "n": 2,
        "max_tokens": 3,
        "structured_outputs": {"choice": ["yes", "no"]},
    }


def test_a_bare_prompt_is_routed_whatever_the_model_unless_it_is_constrained(request_for) -> None:
    assert request_for(["Hello"], "--model", "m")[1] == {"prompt": "Hello", "model": "m", "task": "infobench"}
    endpoint, body = request_for(["Hello"], "--schema", '{"type": "object"}')
    assert (endpoint, body["temperature"]) == (CHAT, 0)


@pytest.mark.parametrize(
    ("given", "labels"),
    [("[-1, 0.5, true]", ["-1", "0.5", "true"]), ('[ "a,b", 1]', ["a,b", "1"]), ("[1], [2]", ["[1]", "[2]"])],
)
def test_choices_may_be_a_json_array(load, given: str, labels: list[str]) -> None:
    assert load("in.txt", "a", "--choices", given)[1].choices == labels
