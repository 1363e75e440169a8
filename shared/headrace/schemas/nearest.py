"""Finds the schema nearest to a client's that llguidance can enforce. This compiles grammars, in the sandbox.

Keywords that llguidance lacks are first rewritten with those that it has. If the result does not compile, the compiler
is asked which parts are at fault, and only those give up keywords.
"""

import json
import re
from itertools import accumulate, chain
from typing import Any, NamedTuple

import llguidance

from headrace.schemas.check import validator_of
from headrace.schemas.dialects import (
    ANNOTATIONS,
    BOUNDS,
    DEFINITION,
    InvalidSchema,
    Json,
    normalized,
    with_subschemas,
)
from headrace.schemas.patterns import regular_parts
from headrace.schemas.trial import unsupported_reason

_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_LARGEST = 10**18  # llguidance spells a range of numbers in 64 bits
_MOST_OPTIONAL = 100  # properties of one object, where the parser cannot follow more
_ONLY_CHECKED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
# What a schema that does not compile gives up, least loss first.
_EXPENDABLE = (
    *("oneOf", "format", "multipleOf", "allOf", "maxLength", "minLength", "pattern", *BOUNDS, "maxProperties"),
    *("minProperties", "patternProperties", "maxItems", "minItems", "required", "enum", "const", "anyOf", "$ref"),
    *("additionalProperties", "prefixItems", "items", "properties"),
)


class Nearest(NamedTuple):
    schema: Json
    unenforced: list[str]  # the keywords that a value may break though it fits `schema`


def nearest_of_each(schemas: list[Json]) -> list[Nearest | str]:
    """For each schema the nearest, or why it is not valid."""
    found: list[Nearest | str] = []
    for schema in schemas:
        try:
            validator_of(schema := normalized(schema))
            found.append(_Search(schema).nearest())
        except InvalidSchema as error:
            found.append(str(error))
    return found


class _Search:
    def __init__(self, schema: Json) -> None:
        self._given: Json = schema.get("$defs", {})
        self._root = {keyword: it for keyword, it in schema.items() if keyword != "$defs"}
        self._definitions: Json = {}
        self._unenforced: list[str] = []

    def nearest(self) -> Nearest:
        root = self._rewritten(self._root)
        self._definitions = rewritten = {name: self._rewritten(it) for name, it in self._given.items()}
        if not self._compiles(root):
            self._definitions = dict.fromkeys(rewritten, True)  # so that none is blamed for the fault of a later one
            for name, definition in rewritten.items():
                self._definitions[name] = self._repaired(definition)
            root = self._repaired(root)
        if unsupported_reason(_grammar(self._whole(root))):
            self._definitions = {name: self._narrow(it) for name, it in self._definitions.items()}
            root = self._narrow(root)
        return Nearest(self._whole(root), [*dict.fromkeys(self._unenforced)])

    def _rewritten(self, schema: Any) -> Any:
        """Replace the keywords that llguidance lacks. The result may also bar some values that would fit."""
        if not isinstance(schema, dict):
            return schema
        self._unenforced += [it for it in _ONLY_CHECKED if it in schema]
        schema = {keyword: it for keyword, it in schema.items() if keyword not in _ONLY_CHECKED}
        if "propertyNames" in schema:
            self._list_names(schema)
        schema = with_subschemas(schema, self._rewritten)
        if schema.pop("uniqueItems", False):
            if (values := self._resolved(schema.get("items")).get("enum")) and "prefixItems" not in schema:
                schema["maxItems"] = min(schema.get("maxItems", len(values)), len(values))
            self._unenforced += ["uniqueItems"] * (schema.get("maxItems", 2) > 1)
        if "pattern" in schema:
            (schema["pattern"], *others), exact = regular_parts(schema["pattern"])
            self._unenforced += [] if exact else ["pattern"]
            if others:
                schema["allOf"] = schema.get("allOf", []) + [{"pattern": it} for it in others]
        unknown = "" if schema.get("format") in _FORMATS else schema.pop("format", "")
        if version := re.fullmatch("uuid([1-8])", unknown):  # pydantic's
            schema.setdefault("pattern", _UUID % version[1])
        if schema.pop("discriminator", None) and "oneOf" in schema and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")  # a tag keeps its branches apart
        for bound in BOUNDS:
            if abs(limit := schema.get(bound, 0)) > _LARGEST and (limit > 0) == ("ax" in bound):
                schema[bound] = _LARGEST if limit > 0 else -_LARGEST
        return schema

    def _list_names(self, schema: Json) -> None:
        """Turn `propertyNames` into `properties` if it lists them, or else into `patternProperties`."""
        names = self._resolved(schema.pop("propertyNames"))
        rules = names.keys() - {"type", *ANNOTATIONS} - ({"format"} if "pattern" in names else set())
        values, listed = schema.get("additionalProperties", True), schema.get("properties", {})
        exact = not listed and (len(rules) == 1 or rules == {"minLength", "maxLength"})
        if "patternProperties" in schema:
            exact = False
        elif keys := names.get("enum", [names["const"]] if "const" in names else []):
            schema |= {"properties": dict.fromkeys(map(str, keys), values) | listed, "additionalProperties": False}
        elif pattern := _pattern_of(names):
            (pattern, *others), whole = regular_parts(pattern)
            exact = exact and whole and not others
            schema |= {"additionalProperties": False} | {"patternProperties": {pattern: values}} if not listed else {}
        else:
            exact = rules == {"format"} and names["format"] not in _FORMATS
        self._unenforced += [] if exact else ["propertyNames"]

    def _repaired(self, schema: Any) -> Any:
        """Return the schema if it compiles, and otherwise with as few keywords taken out as will make it."""
        if not isinstance(schema, dict) or self._compiles(schema):
            return schema
        if self._compiles(schema := with_subschemas(schema, self._repaired)):
            return schema
        present = [[it] for it in _EXPENDABLE if it in schema]
        for dropped in chain(present, accumulate(present)):
            if self._compiles(looser := _without(schema, dropped)):
                self._unenforced += [it for it in dropped if it != "format" or "pattern" not in looser]
                return looser
        return True

    def _narrow(self, schema: Any) -> Any:
        """Open each object with very many optional properties to any key, so that the parser need not track them."""
        if not isinstance(schema, dict):
            return schema
        schema = with_subschemas(schema, self._narrow)
        listed, required = schema.get("properties", {}), set(schema.get("required", ()))
        if len(listed.keys() - required) <= _MOST_OPTIONAL:
            return schema
        self._unenforced.append("properties")
        kept = {name: it for name, it in listed.items() if name in required}
        return schema | {"properties": kept, "additionalProperties": True}

    def _resolved(self, schema: Any) -> Json:
        if isinstance(schema, dict) and "$ref" in schema and schema.keys() <= {"$ref", *ANNOTATIONS}:
            schema = self._given[schema["$ref"].removeprefix(DEFINITION)]
        return schema if isinstance(schema, dict) else {}

    def _whole(self, schema: Any) -> Json:
        root: Json = schema if isinstance(schema, dict) else {}
        refers = self._definitions and '"$ref"' in json.dumps(root)
        return root | {"$defs": self._definitions} if refers else root

    def _compiles(self, schema: Json) -> bool:
        return not llguidance.LLMatcher.validate_grammar(_grammar(self._whole(schema)))


def _grammar(schema: Json) -> str:
    return f"start: %json {json.dumps(schema)}"


def _pattern_of(names: Json) -> str | None:
    """A regex for the strings that fit a schema's pattern, or else its format or its lengths."""
    if "pattern" in names:
        return str(names["pattern"])
    if version := re.fullmatch("uuid([1-8]?)", names.get("format", "")):
        return _UUID % (version[1] or "[1-8]")
    if "minLength" in names or "maxLength" in names:
        return f"^.{{{int(names.get('minLength', 0))},{names.get('maxLength', '')}}}$"
    return None


def _without(schema: Json, keywords: list[str]) -> Json:
    """Drop keywords, so that the schema takes all that it took before."""
    looser = {keyword: it for keyword, it in schema.items() if keyword not in keywords}
    if "oneOf" in keywords and "anyOf" not in schema:
        looser["anyOf"] = schema["oneOf"]
    if "patternProperties" in keywords or "properties" in keywords:
        looser.pop("additionalProperties", None)
    if "prefixItems" in keywords:
        looser.pop("items", None)
    return looser
