"""Schemas of one value each: those that pydantic makes, and some in the ways that zod and older drafts write them."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field, condecimal, confloat, constr


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    pups: list["Dog"] = []


Side = enum.StrEnum("Side", "left right")
Pet = Annotated[Cat | Dog, Field(discriminator="kind")]

_TYPES = [
    *(bytes, complex, Any, None, Side, Pet, Cat | Dog, str | None, Literal[1, "a", None], re.Pattern, pathlib.Path),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, decimal.Decimal, fractions.Fraction),
    *(ipaddress.IPv4Address, ipaddress.IPv6Network, pydantic.IPvAnyAddress, pydantic.HttpUrl, pydantic.PostgresDsn),
    *(pydantic.UUID4, pydantic.SecretStr, pydantic.Base64Bytes, pydantic.ByteSize, pydantic.Json[list[int]]),
    *(set[int], frozenset[Side], tuple[int, str], tuple[()], collections.deque[int], collections.Counter[str]),
    *(dict[Side, int], dict[uuid.UUID, int], dict[constr(min_length=2), int], dict[constr(pattern="^a+$"), int]),
    *(condecimal(max_digits=4, decimal_places=2), confloat(ge=-1e308, le=1e308), confloat(multiple_of=0.25)),
    *(constr(pattern="(?i)^abc$"), constr(pattern=r"^[[:alpha:]]\w\z"), constr(pattern=re.compile(r"\Ax(?!y).\Z"))),
]
_STRING, _NUMBER = {"type": "string"}, {"type": "number"}
_PATTERNS = [
    r"^(?!\.)(?!.*\.\.)[\w'+\-\.]{1,9}@[a-z]+\.[a-z]{2,}$",
    r"^(?=.*[A-Z])(?=.*\d).{4,8}$",
    *(r"^\/a\-b.*", r"\bon\b", r"^(?<x>a|b)\k<x>$", r"^[^]{2}$", r"^[\w-.]+$", r"^[a[]{x}$", r"^\ud83d\ude00\cJ$"),
    *(r"^\p{L}+$", r"^[^\s-]{3}$", r"^.+(?<!\.)$"),
]
_OTHERS = [
    *(_STRING | {"pattern": it} for it in _PATTERNS),
    _STRING | {"format": "time", "pattern": r"^[01]\d:[0-5]\d$"},  # which no time of the RFC's matches
    _STRING | {"format": "starts_with", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]},
    _STRING | {"nullable": True, "enum": [None]},
    {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 2**53 - 1},
    {"type": "array", "items": [_STRING, {"$ref": "#/properties/value/items/0"}], "additionalItems": False},
    {"type": "array", "prefixItems": [], "items": {"anyOf": []}},
    {"type": "object", "propertyNames": _STRING, "additionalProperties": _NUMBER},
    {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": _NUMBER, "required": ["a"]},
    {"type": "object", "properties": {"never": {"not": {}}, "again": {"$ref": "#"}}, "additionalProperties": False},
    {"allOf": [{"properties": {it: _STRING}, "required": [it]} for it in "ab"], "unevaluatedProperties": False},
    {"oneOf": [_NUMBER, {"type": "integer"}]},
    {"not": {}},
]


def holding(value: Any) -> dict[str, Any]:
    return {"type": "object", "properties": {"value": value}, "required": ["value"]}


def of_type(kind: Any) -> dict[str, Any]:
    return pydantic.create_model("Model", value=(kind, ...)).model_json_schema()


FROM_PYDANTIC = [*map(of_type, _TYPES), Dog.model_json_schema()]
REAL_SCHEMAS = FROM_PYDANTIC + [holding(it) | {"$schema": "http://json-schema.org/draft-07/schema#"} for it in _OTHERS]
