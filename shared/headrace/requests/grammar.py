"""Builds the grammar, in llguidance's Lark, that holds a reply to its output format and its tools."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import llguidance

from headrace.requests.chat_template import template_has_tools
from headrace.requests.checker import LARGE, Checker
from headrace.requests.errors import invalid, unsupported
from headrace.requests.request import ChatRequest, Json, OutputFormat, TextRequest, Thinking, Tool
from headrace.tokenizer import CALL, CALL_END, THINK, THINK_END, Tokenizer

MAX_GRAMMAR_CHARACTERS = 256 << 10
# What may come between JSON's tokens: room for indentation, but not for the endless blank lines of a small model.
_WHITESPACE = r"[ ]{1,2}|\n[ ]{0,20}|\n\t{1,10}"
_ERROR_POSITION = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_MAX_UNTRAINED_CALLS = 8  # a model that was not trained on this form of call may never stop making them

_checker = Checker()


class Calling(NamedTuple):
    """The tool calls that a reply may make."""

    tools: list[Tool]
    required: bool
    parallel: bool


def calling_of(request: ChatRequest, tokenizer: Tokenizer) -> Calling | None:
    """Check the tool choice against the tools. None if the reply can call nothing."""
    tools = {tool.name: tool for tool in request.tools}
    choice, param = request.tool_choice, request.param("tool_choice")
    if len(tools) < len(request.tools):
        raise invalid(request.param("tools"), "two tools have the same name; give each its own")
    names = dict.fromkeys(tools if choice.names is None else choice.names)
    for name in names:
        if name not in tools:
            raise invalid(param, f"{param} names {name}, which is not among the tools")
    if choice.required and not names:
        raise invalid(param, f"{param} requires a call, but there are no tools")
    parallel = choice.parallel
    if parallel is None:  # forced into a form of call that it was not trained on, a model repeats its call for ever
        parallel = not choice.required or template_has_tools(tokenizer)
    return Calling([tools[name] for name in names], choice.required, parallel) if names else None


def grammar_of(
    request: TextRequest, tokenizer: Tokenizer, calling: Calling | None = None, thinking: Thinking = "never"
) -> str | None:
    """The reply's grammar, or None if it is unconstrained. This compiles it to check it, so call it on a thread."""
    format, tools_param = request.format, request.param("tools")
    if format is None and calling is None:
        return None
    param = format.param if format else tools_param
    for field in ("ignore_eos", "min_tokens"):
        if getattr(request.sampling, field):
            raise unsupported(request.param(field), f"together with {param}, which decides where the reply ends")

    rules = {"start": "reply"}
    if thinking != "never":
        rules["thought"] = _text_until(THINK_END, tokenizer, rules, "thought_text") + r" /\n{1,2}/?"
        rules["start"] = "thought reply" if thinking == "begun" else f"({_marker(THINK, tokenizer)} thought)? reply"
    if format:
        rules["formatted"] = _format_rule(format)
        _check(f"start: {rules['formatted']}", param)
    tools = calling.tools if calling else []
    rules |= {f"arguments_{number}": _arguments_rule(tool, tools_param) for number, tool in enumerate(tools)}
    rules["reply"] = _calls(calling, bool(format), tokenizer, rules) if calling else "formatted"
    return _check("\n".join(f"{name}: {rule}" for name, rule in rules.items()), param, tools, tools_param)


def _format_rule(format: OutputFormat) -> str:
    if format.schema is not None:
        return _json(format.schema)
    if format.regex is not None:
        return f"/{llguidance.regex_to_lark(format.regex, 'dw')}/"
    return "/" + "|".join(map(_escaped, format.choices or ())) + "/"


def _calls(calling: Calling, formatted: bool, tokenizer: Tokenizer, rules: dict[str, str]) -> str:
    """Add the rules for tool calls, and return the one for the whole reply. `events` parses calls in this form."""
    heads = [
        json.dumps(f'\n{{"name": "{tool.name}", "arguments": ') + f" arguments_{number}"
        for number, tool in enumerate(calling.tools)
    ]
    opener = _marker(CALL, tokenizer)
    rules["call"] = f'({" | ".join(heads)}) "}}\\n" {_marker(CALL_END, tokenizer)}'
    repeats = "*" if template_has_tools(tokenizer) else f"{{0,{_MAX_UNTRAINED_CALLS - 1}}}"
    rules["calls"] = f'call ("\\n" {opener} call){repeats}' if calling.parallel else "call"
    if calling.required:
        return f"{opener} calls"
    if formatted:
        return f"formatted | {opener} calls"
    return f"PREFACE_TEXT? | {_text_until(CALL, tokenizer, rules, 'preface_text')} calls"


def _arguments_rule(tool: Tool, param: str) -> str:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise invalid(param, f"the parameters of the tool {tool.name} must be a schema of type object")
    listed, required = schema.get("properties"), schema.get("required", [])
    simple = schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"))
    if simple and isinstance(listed, dict) and isinstance(required, list) and all(str(it) in listed for it in required):
        schema.setdefault("additionalProperties", False)  # JSON Schema allows other keys, but no function takes them
    return _json(schema, lenient=tool.strict is False)


def _text_until(marker: str, tokenizer: Tokenizer, rules: dict[str, str], name: str) -> str:
    """The rule for free text and then `marker`. The text may not spell the marker, or it would be read as one."""
    rules[name.upper()] = f"/(?s:.+)/ & ~/(?s:.*){_escaped(marker)}(?s:.*)/"
    token = _marker(marker, tokenizer)
    if token.startswith("<["):
        return f"{name.upper()}? {token}"
    rules[f"{name}[lazy]"] = f"/(?s:.*){_escaped(marker)}/"
    return name


def _marker(text: str, tokenizer: Tokenizer) -> str:
    """The rule for a marker: its token if the tokenizer has added one for it, and otherwise its text."""
    token = tokenizer.backend.token_to_id(text)
    return f"<[{token}]>" if token in tokenizer.backend.get_added_tokens_decoder() else json.dumps(text)


def _json(schema: Json, lenient: bool = False) -> str:
    options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def _check(grammar: str, param: str, tools: Sequence[Tool] = (), tools_param: str = "") -> str:
    """Return the grammar if it compiles. The error blames a tool whose own schema does not, and otherwise `param`."""
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(param, f"{param} makes a grammar of {len(grammar)} characters; at most {MAX_GRAMMAR_CHARACTERS}")
    reason = _unsupported_reason(grammar)
    for tool in tools:
        rule = _arguments_rule(tool, tools_param) if reason or len(grammar) > LARGE else ""
        # The trial of the whole grammar may never come to a tool's arguments.
        if (reason or len(rule) > LARGE) and (own := _unsupported_reason(f"start: {rule}")):
            advice = "" if tool.strict is False else '; with "strict": false, unsupported keywords are skipped'
            raise invalid(tools_param, f"the parameters of the tool {tool.name} cannot be enforced: {own}{advice}")
    if reason:
        raise invalid(param, f"{param} cannot be enforced: {reason}")
    return grammar


@lru_cache(maxsize=64)
def _unsupported_reason(grammar: str) -> str:
    lines = _ERROR_POSITION.sub("", _checker.unsupported_reason(grammar)).splitlines()
    # The compiler's other lines quote the grammar, which the client did not write.
    return " ".join(line for at, line in enumerate(lines) if at == 0 or line.startswith("error: "))[:300]
