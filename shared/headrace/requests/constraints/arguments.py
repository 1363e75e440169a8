"""A call's arguments in each syntax: the grammar that holds them to their schema, and the reader that makes them JSON.

XML and Gemma's syntax write strings without escapes, which JSON Schema's compiler cannot constrain. So the plain parts
of a schema are spelled out here, and any other part is written in JSON, which both readers take as well.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from headrace.families import GEMMA_QUOTE, NAME, PARAMETER, PARAMETER_END
from headrace.requests.constraints.lark import Rules, json_rule
from headrace.requests.request import Json
from headrace.requests.scanner import Emit, Reading, Scanner
from headrace.schemas.dialects import ANNOTATIONS, DEFINITION

_ANNOTATIONS = {*ANNOTATIONS, "$defs"}
_KEY = re.compile(r"[\w.$@-]+")
_MAX_DEPTH = 16  # of a schema's plain parts; what lies deeper is JSON
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as XML templates print these


class Schema:
    """A function's normalized parameters, as far as they are plain enough to be written in a syntax other than JSON."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._names: dict[int, str] = {}
        self._parameters = self._properties(root)

    def texts(self) -> dict[str, bool]:
        """The parameters that XML writes as bare text, and whether each may be null."""
        found = {}
        for key, (schema, _) in (self._parameters or {}).items():
            branches = self._branches(schema)
            others = [it for it in branches if _bare(it) != {"type": "null"}]
            if others and all(_strings(it) is not None for it in others):
                found[key] = len(others) < len(branches)
        return found

    def rule(self, syntax: str, rules: Rules) -> str:
        if syntax == "json" or self._parameters is None:
            return json_rule(self._root)
        if syntax == "gemma":
            return self._gemma(self._root, rules, 0)
        parameters, texts = [], self.texts()
        for key, (schema, required) in self._parameters.items():
            values = dict.fromkeys(it for one in self._branches(schema) for it in self._xml(one, key in texts, rules))
            head = rules.literal(PARAMETER.replace(NAME, key))
            parameters.append(f'({head} ({" | ".join(values)}) "\\n"){"" if required else "?"}')
        return " ".join(parameters) or '""'

    def _xml(self, schema: Any, is_text: bool, rules: Rules) -> list[str]:
        """The rules for a value and the tag that ends it."""
        kind = _bare(schema).get("type") if len(_bare(schema)) == 1 else None
        if kind in ("boolean", "null"):
            words = ["true", "false", "True", "False"] if kind == "boolean" else ["null", "None"]
        elif not is_text:
            return [f"{self._json(schema, rules)} {rules.literal(PARAMETER_END)}"]
        elif not (words := _strings(schema) or []):
            return [rules.text_until(PARAMETER_END)]
        return [rules.literal(word + PARAMETER_END) for word in words]

    def _gemma(self, schema: Any, rules: Rules, depth: int) -> str:
        if depth > _MAX_DEPTH:
            return self._json(schema, rules)
        schema = self._resolved(schema)
        if id(schema) not in self._names:  # named before it is made, since a definition may refer to itself
            name = self._names[id(schema)] = rules.add("")
            branches = self._branches(schema)
            rules[name] = " | ".join(self._gemma_branch(it, rules, depth + 1) for it in branches)
        return self._names[id(schema)]

    def _gemma_branch(self, schema: Any, rules: Rules, depth: int) -> str:
        quote, bare = rules.literal(GEMMA_QUOTE), _bare(schema)
        if (words := _strings(schema)) is not None:
            listed = " | ".join(rules.literal(word + GEMMA_QUOTE) for word in words)
            return f"{quote} ({listed or rules.text_until(GEMMA_QUOTE)})"
        if bare.get("type") == "array" and bare.keys() == {"type", "items"}:
            item = self._gemma(bare["items"], rules, depth)
            return f'"[" ({item} ("," {item})*)? "]"'
        if (properties := self._properties(schema)) is None:
            return self._json(schema, rules)
        # From the last key back: what may follow an earlier pair, and what may come where none has.
        later, first = "", ""
        for key in sorted(properties, key=str.lower, reverse=True):  # the order in which the template shows them
            value, required = properties[key]
            pair = f"{json.dumps(key + ':')} {self._gemma(value, rules, depth)}"
            first = rules.add(f"{pair} {later}" + ("" if required else f" | {first or json.dumps('')}"))
            later = rules.add(f'("," {pair}){"" if required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _json(self, schema: Any, rules: Rules) -> str:
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        refers = "$defs" in self._root and '"$ref"' in json.dumps(schema)
        return rules.add(json_rule(schema | {"$defs": self._root["$defs"]} if refers else schema))

    def _properties(self, schema: Any) -> dict[str, tuple[Any, bool]] | None:
        """Each key's schema and whether it is required, for an object that is no more than a list of those."""
        bare = {"required": [], "additionalProperties": False} | _bare(schema)
        listed, required = bare.pop("properties", None), bare.pop("required")
        if bare != {"type": "object", "additionalProperties": False} or not isinstance(listed, dict):
            return None
        if not isinstance(required, list) or not all(isinstance(it, str) and it in listed for it in required):
            return None
        plain = all(_KEY.fullmatch(key) and isinstance(it, dict) for key, it in listed.items())
        return {key: (it, key in required) for key, it in listed.items()} if plain else None

    def _branches(self, schema: Any) -> list[Any]:
        """The alternatives that a schema allows."""
        bare = _bare(schema := self._resolved(schema))
        if len(bare) == 1 and isinstance(listed := bare.get("anyOf", bare.get("type")), list) and listed:
            return [self._resolved(it) if "anyOf" in bare else {"type": it} for it in listed]
        return [schema]

    def _resolved(self, schema: Any) -> Any:
        """The definition that a schema only refers to, or else the schema."""
        bare = _bare(schema)
        return self._root["$defs"][bare["$ref"].removeprefix(DEFINITION)] if bare.keys() == {"$ref"} else schema


def _bare(schema: Any) -> Json:
    """The keywords of a schema that constrain."""
    return {key: it for key, it in schema.items() if key not in _ANNOTATIONS} if isinstance(schema, dict) else {}


def _strings(schema: Any) -> list[str] | None:
    """The strings that a schema lists, none if it takes any string, and None if it is of another kind."""
    bare = _bare(schema)
    if bare == {"type": "string"}:
        return []
    words = bare.pop("enum") if "enum" in bare else [bare.pop("const", None)]
    if not isinstance(words, list) or not words or bare not in ({}, {"type": "string"}):
        return None
    return words if all(isinstance(it, str) and "<" not in it for it in words) else None


def read_json(scanner: Scanner, emit: Emit) -> Reading[bool]:
    """Pass an object on, with Gemma's keys and strings put into quotation marks. Return whether it was complete."""
    depth = 0
    while True:
        run: list[str] = []
        mark = yield from scanner.until(('"', GEMMA_QUOTE, "{", "}", ",", ":"), run.append)
        text = "".join(run)
        emit(json.dumps(text.strip(), ensure_ascii=False) if mark == ":" and text.strip() else text)
        emit('"' if mark == GEMMA_QUOTE else mark)
        if mark == GEMMA_QUOTE:
            yield from _read_text(scanner, GEMMA_QUOTE, emit)
        elif mark == '"':
            while (end := (yield from scanner.until(('"', '\\"', "\\\\"), emit))) not in ('"', ""):
                emit(end)
            emit(end)
        depth += (mark == "{") - (mark == "}")
        if not mark or (mark == "}" and depth <= 0):
            return bool(mark)


def read_xml(scanner: Scanner, emit: Emit, texts: Mapping[str, bool]) -> Reading[bool]:
    """Pass a list of parameters on as an object, and return whether it was complete. `texts` is from the `Schema`."""
    if scanner.text.startswith("{"):
        return (yield from read_json(scanner, emit))
    before, after = PARAMETER.split(NAME)
    emit("{")
    comma = ""
    while (mark := (yield from scanner.until((before, "</function>"), lambda _: None))) == before:
        pieces: list[str] = []
        if not (yield from scanner.until((after,), pieces.append)):
            return False
        key, pieces = "".join(pieces), []
        emit(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        comma, nulls = ", ", ("null" + PARAMETER_END, "None" + PARAMETER_END)
        if key in texts and not (texts[key] and (yield from scanner.starts(nulls))):
            emit('"')
            yield from _read_text(scanner, PARAMETER_END, emit)
        elif (yield from scanner.until((PARAMETER_END,), pieces.append)):
            emit(_as_json("".join(pieces)))
    emit("}" if mark else "")
    return bool(mark)


def _read_text(scanner: Scanner, end: str, emit: Emit) -> Reading[None]:
    """Pass bare text on as the rest of a JSON string."""
    if (yield from scanner.until((end,), lambda text: emit(json.dumps(text, ensure_ascii=False)[1:-1]))):
        emit('"')


def _as_json(text: str) -> str:
    value = _PYTHON.get(text.strip(), text.strip())
    try:
        msgspec.json.decode(value, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    return value
