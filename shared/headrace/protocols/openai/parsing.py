"""Reads a body into its type."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from headrace.protocols.openai.bodies import (
    NOT_FOR_AUDIO,
    NOT_OFFERED,
    ONLY_CHAT,
    ONLY_COMPLETIONS,
    REQUEST_ID,
    AnyBody,
    ChatBody,
    CompletionBody,
    Json,
    SpeechBody,
    TranscriptionBody,
)
from headrace.requests.errors import ApiError, invalid, shown, unsupported

T = TypeVar("T")

MAX_NESTING = 64
_DELIVERY = ("stream", "stream_options", "request_id")  # the same request can be attached to in another way
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_KINDS: dict[str, type[AnyBody]] = {
    "messages": ChatBody,
    "file": TranscriptionBody,  # which may have a prompt too
    "prompt": CompletionBody,
    "input": SpeechBody,
}
_REFUSED = {ChatBody: NOT_OFFERED | ONLY_COMPLETIONS, CompletionBody: NOT_OFFERED | ONLY_CHAT}
is_request_id = re.compile(REQUEST_ID).fullmatch


@dataclass(frozen=True)
class Parsed:
    body: AnyBody
    name: str | None
    digest: str
    size: int
    upload: bytes | None = None  # the file of a form


def parse(data: bytes, kind: type[AnyBody] | None = None, name: str | None = None) -> Parsed:
    """With no `kind`, the fields decide it. `name` is the Idempotency-Key."""
    fields = fields_of(data)
    kind = kind or next((it for field, it in _KINDS.items() if field in fields), CompletionBody)
    return parse_fields(fields, len(data), kind, name)


def parse_fields(fields: Json, size: int, kind: type[AnyBody], name: str | None, upload: bytes | None = None) -> Parsed:
    for field, neutral in _REFUSED.get(kind, NOT_FOR_AUDIO).items():
        if fields.get(field, neutral) != neutral:
            raise unsupported(field, f"{'here' if field in NOT_OFFERED else 'on this route'}; leave it out")
    body: AnyBody = typed(fields, kind)

    if None not in (name, body.request_id) and name != body.request_id:
        raise invalid("request_id", "request_id and the Idempotency-Key header differ; send only one of them")
    name = body.request_id if name is None else name
    if name is None:
        return Parsed(body, None, "", size, upload)
    if not is_request_id(name):
        rule = "1 to 128 letters, digits and _.-, and does not begin with a dot"
        raise invalid("request_id", f"the request's id is {shown(name)}, but an id is {rule}")
    essence = {field: value for field, value in fields.items() if field not in _DELIVERY}
    return Parsed(body, name, hashlib.sha256(msgspec.json.encode(essence, order="sorted")).hexdigest(), size, upload)


def fields_of(data: bytes) -> Json:
    try:
        fields = msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(None, f"the body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(fields, dict):
        raise invalid(None, "the body must be a JSON object", "invalid_json")
    if data.count(b"[") + data.count(b"{") > MAX_NESTING and too_deep(fields):
        raise _too_deep()
    return {field: _whole(value) for field, value in fields.items() if value is not None}


def _whole(value: Any) -> Any:
    """To JSON Schema 64.0 is an integer, and clients that keep their settings as floats send it so."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value


def too_deep(value: Json) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        inside = (item for each in level for item in (each.values() if type(each) is dict else each))
        level = [item for item in inside if type(item) is dict or type(item) is list]
    return bool(level)


def _too_deep() -> ApiError:
    return invalid(None, f"the body is nested more than {MAX_NESTING} levels deep", "body_too_deep")


def typed(fields: Json, kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).rpartition(" - at `$") if " - at `$" in str(error) else (str(error), "", "")
    reason = (reason[0].lower() + reason[1:200]).replace("`", "")
    if not path:
        missing = reason.rpartition(" ")[2]
        raise invalid(missing, f"the body needs the field {missing}", "missing_required_parameter")
    value: Any = fields
    for key, index in _STEP.findall(path):
        value = value[key or int(index)]
    param = path.strip(".`").removesuffix("[...]")
    raise invalid(param, f"{param} is {shown(value)}: {reason}")
