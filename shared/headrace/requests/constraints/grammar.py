"""Builds the grammar, in llguidance's Lark, that holds a reply to its output format and its tools."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import llguidance

from headrace.families import CALLS, DEFAULT_CALL, DEFAULT_THOUGHT, NAME, NAME_RULE, PATTERNS, THOUGHTS, ThoughtForm
from headrace.requests.constraints.arguments import Schema
from headrace.requests.constraints.lark import Rules, escaped, json_rule
from headrace.requests.constraints.schemas import MAX_GRAMMAR_CHARACTERS, TOO_LARGE, enforced_schema, enforced_tools
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.request import ChatRequest, Json, OutputFormat, TextRequest, Thinking, Tool
from headrace.requests.tool_turns import tool_use_of
from headrace.schemas.sandbox import LimitExceeded, sandboxed
from headrace.schemas.trial import unsupported_reason
from headrace.tokenizer import Tokenizer

_ERROR_POSITION = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_MAX_UNTRAINED_CALLS = 8  # a model that was not trained on this form of call may never stop making them


class Calling(NamedTuple):
    """The tool calls that a reply may make."""

    tools: list[Tool]  # with the nearest schemas that can be enforced
    required: bool
    parallel: bool
    form: str  # a name in `CALLS`
    trained: bool  # whether that is the model's own


def calling_of(request: ChatRequest, tokenizer: Tokenizer) -> Calling | None:
    """Check the tool choice against the tools. None if the reply can call nothing. Call it on a thread."""
    for tool in request.tools:
        if not re.fullmatch(PATTERNS[NAME], tool.name):
            param = tool.name_param
            raise invalid(param, f"{param} names a tool {shown(tool.name)}, but a tool's name has {NAME_RULE}")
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
    if not names:
        return None
    parallel, use = choice.parallel, tool_use_of(tokenizer)
    if parallel is None:  # forced into a form of call that it was not trained on, a model repeats its call for ever
        parallel = not choice.required or bool(use)
    form = use.form if use else DEFAULT_CALL
    enforced = enforced_tools([tools[name] for name in names], request.param("tools"))
    return Calling(enforced, choice.required, parallel, form, bool(use))


def texts_of(calling: Calling) -> dict[str, dict[str, bool]]:
    """What a reader must know of the tools' schemas to turn their arguments into JSON."""
    is_xml = CALLS[calling.form].arguments == "xml"
    return {tool.name: Schema(_parameters(tool)).texts() for tool in calling.tools if is_xml}


def grammar_of(
    request: TextRequest, tokenizer: Tokenizer, calling: Calling | None = None, thinking: Thinking = "never"
) -> str | None:
    """The reply's grammar, or None if it is unconstrained. This compiles it to check it, so call it on a thread."""
    format = request.format
    if format is None and calling is None:
        return None
    param = format.param if format else request.param("tools")
    for field in ("ignore_eos", "min_tokens"):
        if getattr(request.sampling, field):
            raise unsupported(request.param(field), f"together with {param}, which decides where the reply ends")

    for syntaxes in _syntaxes(calling, tokenizer) if calling else [[]]:
        grammar = _grammar(format, tokenizer, calling, thinking, syntaxes)
        if not (reason := _unsupported_reason(grammar)):
            return grammar
    raise invalid(param, f"{param} cannot be enforced: {reason}")


def _syntaxes(calling: Calling, tokenizer: Tokenizer) -> Iterator[list[str]]:
    """Yield a syntax for each tool's arguments, and then those to fall back on. Every reader takes JSON too."""

    def compiles(tool: Tool) -> bool:
        """Whether the tool's arguments compile in the model's own syntax.

        A part that no value fits compiles within its schema, but not apart from it.
        """
        rules = Rules(tokenizer)
        rules["start"] = Schema(_parameters(tool)).rule(own, rules)
        return not _unsupported_reason(str(rules))

    own = CALLS[calling.form].arguments
    yield [own] * len(calling.tools)
    if own != "json":
        yield [own if compiles(tool) else "json" for tool in calling.tools]
        yield ["json"] * len(calling.tools)  # which makes the smallest grammar


def _grammar(
    format: OutputFormat | None, tokenizer: Tokenizer, calling: Calling | None, thinking: Thinking, syntaxes: list[str]
) -> str:
    rules, thought = Rules(tokenizer), None if thinking == "never" else tokenizer.thought or THOUGHTS[DEFAULT_THOUGHT]
    rules["start"] = "reply"
    if thought:
        rules["thought"] = rules.text_until(thought.end) + r" /\n{1,2}/?"
        opening = "thought" if thinking == "begun" else f"({rules.literal(thought.start)} thought)?"
        rules["start"] = f"{opening} reply"
    if format:
        rules["formatted"] = _format_rule(format)
        if reason := _unsupported_reason(f"start: {rules['formatted']}"):  # a trial of the whole may never come to it
            raise invalid(format.param, f"{format.param} cannot be enforced: {reason}")
    rules["header"] = rules.any_of(thought.headers) if thought and thought.headers else '""'
    if calling:
        _add_calls(calling, rules, syntaxes)
    rules["reply"] = _reply(calling, bool(format), thought, rules) if calling else "header formatted"
    return str(rules)


def _format_rule(format: OutputFormat) -> str:
    if format.schema is not None:
        return json_rule(enforced_schema(format))
    if format.regex is not None:
        return f"/{llguidance.regex_to_lark(format.regex, 'dw')}/"
    return "/" + "|".join(map(escaped, format.choices or ())) + "/"


def _add_calls(calling: Calling, rules: Rules, syntaxes: list[str]) -> None:
    """Add the rule `calls`, for all that follows the opening of tool calls."""
    form, each = CALLS[calling.form], []
    for tool, syntax in zip(calling.tools, syntaxes, strict=True):
        arguments = Schema(_parameters(tool)).rule(syntax, rules)
        each.append(f"{rules.any_of(it.replace(NAME, tool.name) for it in form.heads)} {rules.add(arguments)}")
    rules["call"] = f"({' | '.join(each)}) {rules.any_of(form.tails)}"
    repeats = "*" if calling.trained else f"{{0,{_MAX_UNTRAINED_CALLS - 1}}}"
    more = f"({rules.literal(form.separator)} call){repeats}" if calling.parallel and form.separator is not None else ""
    rules["calls"] = f"call {more} {rules.literal(form.closing)}"


def _reply(calling: Calling, formatted: bool, thought: ThoughtForm | None, rules: Rules) -> str:
    """The rule for all that follows the thought, in a reply that may call tools."""
    form = CALLS[calling.form]
    unmarked = formatted and form.heads[0].startswith("{")  # it could be the formatted text
    calls = f"{rules.any_of(it for it in form.openings if it or not unmarked)} calls"
    if not form.leading:
        calls = f"header {calls}"
    if calling.required:
        return calls
    if formatted:
        return f"header formatted | {calls}"
    if not form.leading:
        rest = rules.any_of(it.removeprefix(form.marker) for it in form.openings)
        return f"header ({rules.text(without=form.marker)} | {rules.text_until(form.marker)} {rest} calls)"
    if thought and thought.headers:
        return f"header {rules.text(without=thought.end)} | (header {rules.text_until(thought.end)})? {calls}"
    return f"{rules.text(not_starting=form.starts(formatted))} | {calls}"


def _parameters(tool: Tool) -> Json:
    schema = tool.schema if tool.parameters else tool.schema | {"properties": {}}
    listed, required = schema.get("properties"), schema.get("required", [])
    simple = schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"))
    if simple and isinstance(listed, dict) and isinstance(required, list) and all(str(it) in listed for it in required):
        schema.setdefault("additionalProperties", False)  # JSON Schema allows other keys, but no function takes them
    return schema


def _unsupported_reason(grammar: str) -> str:
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        return f"it makes a grammar of {len(grammar)} characters; at most {MAX_GRAMMAR_CHARACTERS}"
    return _tried(grammar)


@lru_cache(maxsize=64)
def _tried(grammar: str) -> str:
    try:
        lines = _ERROR_POSITION.sub("", sandboxed(unsupported_reason, grammar)).splitlines()
    except LimitExceeded:
        return TOO_LARGE
    # The compiler's other lines quote the grammar, which the client did not write.
    return " ".join(line for at, line in enumerate(lines) if at == 0 or line.startswith("error: "))[:300]
