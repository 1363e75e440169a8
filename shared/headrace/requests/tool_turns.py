"""Finds the form in which a chat template writes tool calls, and shows it tools, calls and results as it needs them."""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from headrace.families import CALLS, DEFAULT_CALL, ID, NAME, PARAMETER, PARAMETER_END, PATTERNS, CallForm
from headrace.requests.request import Json
from headrace.tokenizer import Tokenizer

_PROBE_ID = "probe0001"
_PROBE_ARGUMENTS = {
    "json": '{"key": 1}',
    "gemma": "{key:1}",
    "xml": f"{PARAMETER.replace(NAME, 'key')}1{PARAMETER_END}\n",
}


class ToolUse(NamedTuple):
    """What a template does with tools."""

    form: str  # a name in `CALLS`
    lists_tools: bool  # otherwise they go in the system message
    arguments_as_text: bool  # it joins them to other text, and so fails on an object
    needs_null: bool  # it shows a turn's calls rightly only if the turn's content is None
    needs_all_fields: bool = False  # it fails on a tool with no description or no parameters


@lru_cache(maxsize=16)
def tool_use_of(tokenizer: Tokenizer) -> ToolUse | None:
    """Put a call and its result through the template. None if it does not write them in any form that is known."""
    call = {"id": _PROBE_ID, "type": "function", "function": {"name": "probe", "arguments": {"key": 1}}}
    turns: list[Json] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "probe-text", "tool_calls": [call]},
        {"role": "tool", "content": "probe-result", "tool_call_id": _PROBE_ID},
    ]
    tool = {"name": "probe", "description": "probe-description", "parameters": {"type": "object", "properties": {}}}

    def shown(use: ToolUse, tool: Json) -> str:
        try:
            return tokenizer.render(in_own_form(turns, [], use)[0], tools=[{"type": "function", "function": tool}])
        except (ValueError, LookupError, ArithmeticError, AttributeError):
            return ""

    for needs_null, arguments_as_text in product((False, True), repeat=2):
        text = shown(use := ToolUse(DEFAULT_CALL, True, arguments_as_text, needs_null), tool)
        before, result, after = text.partition("probe-result")
        if not result or "probe-text" in after or before.count("probe-text") > 1:
            continue
        lists_tools = "probe-description" in text
        for name, form in CALLS.items():
            # A model that is distilled from another can have its template, but neither its tokens nor its training.
            trained = form.marker in tokenizer.added_tokens or (lists_tools and form.marker in text)
            if trained and any(it in text for it in _probe_calls(form)):
                return ToolUse(name, lists_tools, arguments_as_text, needs_null, not shown(use, {"name": "probe"}))
    return None


def _probe_calls(form: CallForm) -> Iterator[str]:
    for parts in product(form.openings, form.heads, [_PROBE_ARGUMENTS[form.arguments]], form.tails):
        yield "".join(parts).replace(NAME, "probe").replace(ID, _PROBE_ID)


def in_own_form(turns: list[Json], tools: list[Json], use: ToolUse) -> tuple[list[Json], list[Json]]:
    """The turns and the tools for a template that writes calls itself."""
    form = CALLS[use.form]

    def call_of(call: Json) -> Json:
        function = call["function"]
        if use.arguments_as_text and not isinstance(function["arguments"], str):
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"id": _short(call["id"]) if form.short_ids else call["id"], "function": function}

    def turn_of(turn: Json) -> Json:
        if "tool_calls" in turn:
            return (
                turn
                | {"tool_calls": [*map(call_of, turn["tool_calls"])]}
                | ({"content": None} if use.needs_null else {})
            )
        if form.short_ids and turn["role"] == "tool":
            return turn | {"tool_call_id": _short(turn.get("tool_call_id", ""))}
        return turn

    turns = [*map(turn_of, _one_call_a_turn(turns) if form.separator is None else turns)]
    if not use.lists_tools:
        return with_instructions(turns, tools, form), []
    if use.needs_all_fields:
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [it | {"function": {"name": ""} | blank | it["function"]} for it in tools]
    return turns, tools


def _short(id: str) -> str:
    return id if re.fullmatch(PATTERNS[ID], id) else hashlib.sha256(id.encode()).hexdigest()[:9]


def _one_call_a_turn(turns: list[Json]) -> Iterator[Json]:
    """Give each of a turn's calls a turn of its own, with its result behind it."""
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: dict[str | None, list[Json]] = {}
        while at < len(turns) and turns[at]["role"] == "tool":
            results.setdefault(turns[at].get("tool_call_id"), []).append(turns[at])
            at += 1
        for number, call in enumerate(calls):
            yield ({"role": turn["role"], "content": ""} if number else turn) | {"tool_calls": [call]}
            if own := results.get(call["id"]):
                yield own.pop(0)
        yield from (it for rest in results.values() for it in rest)


def as_text(original: list[Json], tools: list[Json]) -> list[Json]:
    """Write tools, calls and results out as alternating plain turns, for a template that cannot write them."""
    form, turns, after_result = CALLS[DEFAULT_CALL], list[Json](), False
    for turn in original:
        role, parts = turn["role"], [turn["content"]]
        for function in (call["function"] for call in turn.get("tool_calls", ())):
            parts.append(form.text(function["name"], json.dumps(function["arguments"], ensure_ascii=False)))
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{turn['content']}\n</tool_response>"]
        text = "\n".join(filter(None, parts))
        if after_result and role == "user":
            turns[-1]["content"] += f"\n{text}"
        else:
            turns.append({"role": role, "content": text})
        after_result = turn["role"] == "tool"
    return with_instructions(turns, tools, form, "Its result then comes in <tool_response> tags. ")


def with_instructions(turns: list[Json], tools: list[Json], form: CallForm, about_results: str = "") -> list[Json]:
    """Describe the tools, and how to call them, in the system message."""
    if not tools:
        return turns
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.text("the function's name", '{"argument": "value"}')
    instructions = (
        f"You have these functions, each with the JSON Schema of its arguments:\n{listing}\n\n"
        f"When one of them helps, call it by replying in exactly this form:\n{example}\n"
        f"{about_results}When none helps, answer in plain words."
    )
    system, *rest = turns if turns[0]["role"] == "system" else [{"role": "system", "content": ""}, *turns]
    return [system | {"content": f"{system['content']}\n\n{instructions}".lstrip()}, *rest]
