"""Rewrites a schema of any draft, or of OpenAPI, as one of draft 2020-12 that accepts the same values.

In the result every `$ref` names an entry of the root's `$defs`, and no keyword is left that is unknown or constrains
nothing, apart from the few that describe a value to a model. A malformed keyword stays, for the validator to refuse.
"""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from headrace.schemas.patterns import respelled

Json = dict[str, Any]
Schema = Json | bool

DEFINITION = "#/$defs/"
ANNOTATIONS = {"title": str, "description": str, "default": object, "examples": list}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

# The keywords that hold one schema, a list of them, and a mapping to them.
_ONE = ("items", "additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties")
_CONDITIONS = ("contains", "not", "if", "then", "else")  # in which even a schema that takes anything matters
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPPINGS = ("properties", "patternProperties", "dependentSchemas")
_KNOWN = {
    *(*_ONE, *_CONDITIONS, *_LISTS, *_MAPPINGS, *BOUNDS, "$ref", "type", "enum", "const", "multipleOf", "required"),
    *("pattern", "format", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems", "minContains"),
    *("maxContains", "minProperties", "maxProperties", "dependentRequired", "discriminator"),
}
_NEEDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
_BASE = "https://schema.invalid/"  # of a schema with no `$id`; `urljoin` resolves only under a scheme that it knows


class InvalidSchema(ValueError):
    """A client's schema cannot be used. The message tells its author why."""


def normalized(schema: Json) -> Json:
    """Rewrite a schema as one of draft 2020-12.

    Raises InvalidSchema for a reference to anything outside the schema, since nothing is ever fetched.
    """
    rewriter = _Rewriter(schema)
    root = rewriter.rewrite(schema, _BASE)
    root = root if isinstance(root, dict) else {"allOf": [root]}
    return root | {"$defs": rewriter.definitions} if rewriter.definitions else root


def with_subschemas(schema: Json, change: Callable[[Any], Any]) -> Json:
    """Return a copy in which `change` has been applied to each schema directly inside this one."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _ONE or keyword in _CONDITIONS:
            changed[keyword] = change(value)
        elif keyword in _LISTS and isinstance(value, list):
            changed[keyword] = [*map(change, value)]
        elif keyword in _MAPPINGS and isinstance(value, dict):
            changed[keyword] = {name: change(it) for name, it in value.items()}
    return changed


def takes_anything(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= ANNOTATIONS.keys())


class _Rewriter:
    def __init__(self, root: Json) -> None:
        self.definitions: dict[str, Schema] = {}  # each after those that it refers to, except in a cycle
        self._names: dict[int, str] = {}  # of the schemas that are referred to, by their identity
        self._taken: set[str] = set()
        self._resources: dict[str, tuple[Any, str]] = {_BASE: (root, _BASE)}  # by URI: a schema, and the base around it
        self._index(root, _BASE)

    def rewrite(self, schema: Any, base: str) -> Any:
        if not isinstance(schema, dict):
            return schema
        base = _base_within(schema, base)
        result = with_subschemas(_current(schema), lambda it: self.rewrite(it, base))
        if isinstance(reference := result.get("$ref"), str):
            result["$ref"] = DEFINITION + self._define(reference, base)
        if takes_anything(result.get("not")) or [] in (result.get("anyOf"), result.get("oneOf")):
            return False
        result = {keyword: value for keyword, value in result.items() if _matters(keyword, value, result)}
        return {"anyOf": [result, {"type": "null"}]} if schema.get("nullable") is True else result

    def _index(self, value: Any, base: str) -> None:
        """Note each schema that has an `$id` or an anchor."""
        inner = base
        if isinstance(value, dict):
            inner = _base_within(value, base)
            names = [value.get(it) for it in ("$anchor", "$dynamicAnchor")] + [str(value.get("$id")).partition("#")[2]]
            for uri in [inner, *(f"{inner}#{name}" for name in names if name and isinstance(name, str))]:
                self._resources.setdefault(uri, (value, base))
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self._index(item, inner)

    def _define(self, reference: str, base: str) -> str:
        """Make a definition of the schema that a reference means, and return its name."""
        target, base = self._find(reference, base)
        if id(target) not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "", reference.rpartition("/")[2])[:64] or "root"

            while name in self._taken:
                name += f"-{len(self._taken)}"
            self._taken.add(name)
            self._names[id(target)] = name
            self.definitions[name] = self.rewrite(target, base)
        return self._names[id(target)]

    def _find(self, reference: str, base: str) -> tuple[Any, str]:
        uri, fragment = urldefrag(_joined(base, reference))
        if uri not in self._resources:
            raise InvalidSchema(f"its $ref {reference!r:.100} is to another document, which is never fetched")
        try:
            if fragment and not fragment.startswith("/"):
                return self._resources[f"{uri}#{fragment}"]
            target, base = self._resources[uri]
            for step in unquote(fragment).split("/")[1:]:
                base = _base_within(target, base) if isinstance(target, dict) else base
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise InvalidSchema(f"its $ref {reference!r:.100} refers to nothing in it") from None
        return target, base


def _base_within(schema: Json, base: str) -> str:
    return urldefrag(_joined(base, schema["$id"])).url if isinstance(schema.get("$id"), str) else base


def _joined(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        raise InvalidSchema(f"{reference!r:.100} is not a URI") from None


def _current(schema: Json) -> Json:
    """Spell one schema's own keywords as draft 2020-12 does. Typed clients send null for one that is not set."""
    schema = {keyword: it for keyword, it in schema.items() if it is not None or keyword in ("const", "default")}
    for dynamic in schema.keys() & {"$dynamicRef", "$recursiveRef"}:
        schema.setdefault("$ref", schema[dynamic])
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    for bound, exclusive in zip(BOUNDS[:2], BOUNDS[2:], strict=True):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(dependencies := schema.get("dependencies"), dict):
        schema["dependentRequired"] = {name: it for name, it in dependencies.items() if isinstance(it, list)}
        schema["dependentSchemas"] = {name: it for name, it in dependencies.items() if not isinstance(it, list)}
    if schema.get("properties") == []:  # as PHP writes an empty object
        schema["properties"] = {}
    required, properties = schema.get("required", []), schema.get("properties")
    if isinstance(required, bool):  # draft 3 says it in the property itself
        del schema["required"]
    listed = properties.items() if isinstance(properties, dict) and isinstance(required, list) else ()
    if own := [name for name, it in listed if isinstance(it, dict) and it.get("required") is True]:
        schema["required"] = required + own
    for keyword in ("required", "type"):
        if isinstance(names := schema.get(keyword), list) and all(isinstance(it, str) for it in names):
            schema[keyword] = [*dict.fromkeys(names)]
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = respelled(schema["pattern"])
    if isinstance(by_pattern := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {respelled(pattern): it for pattern, it in by_pattern.items()}
    return schema


def _matters(keyword: str, value: Any, schema: Json) -> bool:
    if keyword in ANNOTATIONS:
        return isinstance(value, ANNOTATIONS[keyword])
    if keyword in ("propertyNames", "unevaluatedItems", "unevaluatedProperties"):
        is_name = keyword == "propertyNames" and isinstance(value, dict) and value.get("type") == "string"
        return not takes_anything({it: value[it] for it in value if it != "type"} if is_name else value)
    if keyword in ("allOf", "prefixItems", "patternProperties", "dependentRequired", "dependentSchemas", "uniqueItems"):
        return bool(value)
    if keyword == "if":
        return "then" in schema or "else" in schema
    return keyword in _KNOWN and _NEEDS.get(keyword, keyword) in schema
