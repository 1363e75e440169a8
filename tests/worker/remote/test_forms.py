"""Regexes that llama.cpp cannot be given, and tools for a server that does not show them."""

import json

import jsonschema
import pytest

from headrace.requests.constraints.gbnf import gbnf_of_regex
from headrace_worker.engine.detokenizer import Stops
from headrace_worker.engine.interface import EngineError
from headrace_worker.engine.remote.server import Piece
from headrace_worker.engine.remote.tools import ToolReply, reply_schema


def conversation(choice="auto", **schemas):
    tools = [{"function": {"name": name, "parameters": schema}} for name, schema in schemas.items()]
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": True}


@pytest.mark.parametrize(
    ("regex", "words"),
    [
        (r"\p{L}", "syntax"),
        ("(?i)a", "flags"),
        ("(?s:.)", "flags"),
        ("[[:alpha:]]", "nested"),
        ("[a-z&&b]", "set operations"),
        (r"a\b", "boundaries"),
        ("a^b", "anchors"),
        ("(a?)*", "may be empty"),
        ("a{2000}", "1999"),
        ("(a{1,50}){50}", "1999"),
        (r"[^\s\S]", "empty class"),
        ("(" * 2000 + ")" * 2000, "syntax"),
    ],
    ids=lambda it: it[:20],
)
def test_a_regex_with_no_translation_is_refused(regex, words):
    with pytest.raises(ValueError, match=words):
        gbnf_of_regex(regex)


def test_each_tool_keeps_its_own_definitions():
    def taking(kind):
        return {"$defs": {"It": {"type": kind}}, "properties": {"a": {"$ref": "#/$defs/It"}, "more": {"$ref": "#"}}}

    fits = jsonschema.Draft202012Validator(reply_schema(conversation(f=taking("string"), g=taking("null")))).is_valid
    assert fits({"name": "f", "arguments": {"more": {"a": ""}}}) and fits({"answer": ""})
    assert not fits({"name": "g", "arguments": {"more": {"a": ""}}})
    assert not jsonschema.Draft202012Validator(reply_schema(conversation("required", f=None))).is_valid({"answer": ""})


def read(text, cut_short, stop=()):
    reply = ToolReply(conversation(f=None), described=True)
    reply.add(Piece(text=text))
    return reply.text(Stops(stop), cut_short)


def test_a_described_reply_may_be_cut_anywhere():
    answer = 'A "b"\n🙂 c'
    whole, call = json.dumps({"answer": answer}), json.dumps({"name": "f", "arguments": {"a": "b"}})
    texts = [read(whole[:size], True) for size in range(len(whole) + 1)]
    assert {*texts} == {answer[:size] for size in range(len(answer) + 1)} and texts == sorted(texts)
    assert {read(call[:size], True) for size in range(len(call))} == {""}
    assert read(whole, False, stop=["\n"]) == 'A "b"'
    with pytest.raises(EngineError, match="did not hold"):
        read("Paris is", False)
