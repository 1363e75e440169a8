"""Builds the grammar, in llguidance's Lark, that holds a reply to its format and its tools."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache

import llguidance

from headrace.protocols.openai.bodies import Body, Function, Json, StructuredOutputs
from headrace.requests.checker import Checker
from headrace.requests.errors import invalid, unsupported
from headrace.requests.shape import Thinking
from headrace.requests.tools import Calling, template_has_tools
from headrace.tokenizer import CALL, CALL_END, THINK, THINK_END, Tokenizer

MAX_GRAMMAR_CHARACTERS = 256 << 10
# Room for indentation, but none for the endless blank lines into which a small model falls.
_WHITESPACE = r"[ ]{1,2}|\n[ ]{0,20}|\n\t{1,10}"
_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")

_UNTAUGHT_CALLS = 8  # a model that never learnt this framing may not know when to stop calling
_checker = Checker()


@dataclass(frozen=True)
class Format:
    param: str
    rule: str
    schema: Json | None = None


def format_of(body: Body) -> Format | None:
    """The constraint on a reply's text, under whichever field it came."""
    found = []
    if body.response_format and body.response_format.type == "json_object":
        found.append(Format("response_format", _json({"type": "object"}), {"type": "object"}))
    elif body.response_format and body.response_format.type == "json_schema":
        named = body.response_format.json_schema
        if named is None or named.schema is None:
            raise invalid("response_format", "response_format of type json_schema needs json_schema.schema")
        found.append(Format("response_format", _json(named.schema), named.schema))
    guided = StructuredOutputs(body.guided_json, body.guided_regex, body.guided_choice)
    for prefix, given in (("structured_outputs.", body.structured_outputs or StructuredOutputs()), ("guided_", guided)):
        if given.json is not None:
            found.append(Format(f"{prefix}json", _json(given.json), given.json))
        if given.regex is not None:
            found.append(Format(f"{prefix}regex", f"/{llguidance.regex_to_lark(given.regex, 'dw')}/"))
        if given.choice is not None:
            found.append(Format(f"{prefix}choice", "/" + "|".join(map(_escaped, given.choice)) + "/"))
    if len(found) > 1:
        raise invalid(found[1].param, f"{found[0].param} and {found[1].param} both constrain the reply; send one")
    return found[0] if found else None


def grammar_of(
    body: Body, tokenizer: Tokenizer, calling: Calling | None = None, thinking: Thinking = "never"
) -> str | None:
    """Checked, which takes a while. None where the reply is free."""
    format = format_of(body)
    if format is None and calling is None:
        return None
    param = format.param if format else "tools"
    if body.ignore_eos or body.min_tokens:
        field = "ignore_eos" if body.ignore_eos else "min_tokens"
        raise unsupported(field, f"together with {param}, which decides where the reply ends")

    rules = {"start": "reply"}
    if thinking != "never":
        rules["thought"] = _text_until(THINK_END, tokenizer, rules, "thought_text") + r" /\n{1,2}/?"
        rules["start"] = "thought reply" if thinking == "begun" else f"({_marker(THINK, tokenizer)} thought)? reply"
    if format:
        _check(f"start: {format.rule}", format.param)
        rules["formatted"] = format.rule
    rules["reply"] = _calls(calling, bool(format), tokenizer, rules) if calling else "formatted"
    return _check("\n".join(f"{name}: {rule}" for name, rule in rules.items()), param, calling)


def _calls(calling: Calling, formatted: bool, tokenizer: Tokenizer, rules: dict[str, str]) -> str:
    """Adds the rules for tool calls, and returns the one for the whole reply. `answer.message` reads this framing."""
    heads = []
    for number, function in enumerate(calling.functions):
        rules[f"arguments_{number}"] = _arguments(function)
        heads.append(json.dumps(f'\n{{"name": "{function.name}", "arguments": ') + f" arguments_{number}")
    opener = _marker(CALL, tokenizer)
    rules["call"] = f'({" | ".join(heads)}) "}}\\n" {_marker(CALL_END, tokenizer)}'
    repeats = "*" if template_has_tools(tokenizer) else f"{{0,{_UNTAUGHT_CALLS - 1}}}"
    rules["calls"] = f'call ("\\n" {opener} call){repeats}' if calling.parallel else "call"
    if calling.required:
        return f"{opener} calls"
    if formatted:
        return f"formatted | {opener} calls"
    return f"PREFACE_TEXT? | {_text_until(CALL, tokenizer, rules, 'preface_text')} calls"


def _arguments(function: Function) -> str:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise invalid("tools", f"the parameters of the tool {function.name} must be a schema of type object")
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"))
    if plain and isinstance(listed, dict) and isinstance(required, list) and all(str(it) in listed for it in required):
        schema.setdefault("additionalProperties", False)  # the schema allows others, but no function takes them
    return _json(schema, lenient=function.strict is False)


def _text_until(marker: str, tokenizer: Tokenizer, rules: dict[str, str], name: str) -> str:
    """Free text and then `marker`. The text cannot spell the marker, which would be read as the real one."""
    rules[name.upper()] = f"/(?s:.+)/ & ~/(?s:.*){_escaped(marker)}(?s:.*)/"
    token = _marker(marker, tokenizer)
    if token.startswith("<["):
        return f"{name.upper()}? {token}"
    rules[f"{name}[lazy]"] = f"/(?s:.*){_escaped(marker)}/"
    return name


def _marker(text: str, tokenizer: Tokenizer) -> str:
    token = tokenizer.backend.token_to_id(text)
    return f"<[{token}]>" if token in tokenizer.backend.get_added_tokens_decoder() else json.dumps(text)


def _json(schema: Json, lenient: bool = False) -> str:
    options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def _check(grammar: str, param: str, calling: Calling | None = None) -> str:
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(param, f"{param} makes a grammar of {len(grammar)} characters; at most {MAX_GRAMMAR_CHARACTERS}")
    if not (objection := _objection(grammar)):
        return grammar
    for function in calling.functions if calling else ():
        if own := _objection(f"start: {_arguments(function)}"):
            advice = "" if function.strict is False else '; with "strict": false, unsupported keywords are skipped'
            raise invalid("tools", f"the parameters of the tool {function.name} cannot be enforced: {own}{advice}")
    raise invalid(param, f"{param} cannot be enforced: {objection}")


@lru_cache(maxsize=64)
def _objection(grammar: str) -> str:
    lines = _PLACE.sub("", _checker.objection(grammar)).splitlines()
    # The other lines quote the grammar, which the client did not write.
    return " ".join(line for at, line in enumerate(lines) if at == 0 or line.startswith("error: "))[:300]
