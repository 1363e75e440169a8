"""What every protocol's adapter does to a JSON body: decode it within bounds, check its types, and read its name."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from headrace.requests.errors import ApiError, invalid, shown, unsupported
from headrace.requests.request import Json

T = TypeVar("T")

MAX_NESTING = 64
MAX_STRUCTURE = 250_000  # arrays, objects and keys. Decoding holds the GIL, and each takes 30 times its bytes
_BLOCK = 1 << 16
MAX_METADATA_BYTES = 65_536  # of compact JSON
REQUEST_ID = r"[A-Za-z0-9_:-][A-Za-z0-9_.:-]{0,127}"
REQUEST_ID_RULE = "1 to 128 letters, digits and _.:-, and does not begin with a dot"
is_request_id = re.compile(REQUEST_ID).fullmatch
_NOT_DIGESTED = ("stream", "stream_options", "request_id")  # a retry may attach to its request in another way
_PATH_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_VALIDATION_ERROR = re.compile(r"(?s)(.*) - at (`key` in )?`\$(.*)`")
_LONE_SURROGATE = re.compile(rb"(?i)\\ud[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w)\\ud[c-f]\w\w")


def fields_of(data: bytes) -> Json:
    """Decode a body, leaving out its null fields."""
    check_structure([data])
    try:
        fields = decoded(data)
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(None, f"the body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(fields, dict):
        raise invalid(None, "the body must be a JSON object", "invalid_json")
    if data.count(b"[") + data.count(b"{") > MAX_NESTING and too_deep(fields):
        raise _too_deep()
    return {field: _int_if_whole(value) for field, value in fields.items() if value is not None}


def refuse_fields(fields: Json, harmless: Json) -> None:
    """Refuse each field that `harmless` lists, unless it has the value there, at which it changes nothing."""
    for field, value in harmless.items():
        if fields.get(field, value) != value:
            raise unsupported(field, "on this route; leave it out")


def decoded(data: bytes, decode: Callable[[bytes], Any] = msgspec.json.decode) -> Any:
    """Decode JSON, with U+FFFD for half of a surrogate pair. JavaScript leaves one where it cuts a text in an emoji."""
    try:
        return decode(data)
    except msgspec.DecodeError:
        # Escaped backslashes are respelled first, so that each backslash that is left begins an escape.
        mended, count = _LONE_SURROGATE.subn(rb"\\ufffd", data.replace(b"\\\\", b"\\u005c"))
        if not count:
            raise
    return decode(mended)


def check_structure(texts: Sequence[bytes], what: str = "the body") -> None:
    """Refuse JSON texts that together have too many arrays, objects and keys, without decoding them."""
    if sum(map(len, texts)) <= MAX_STRUCTURE or sum(map(_openers, texts)) <= MAX_STRUCTURE:
        return
    count = 0
    for text in texts:  # count again, without what is in strings
        data, in_string = text.replace(b"\\\\", b"").replace(b'\\"', b""), 0
        for start in range(0, len(data), _BLOCK):
            pieces = data[start : start + _BLOCK].split(b'"')
            count += _openers(b"".join(pieces[in_string::2]))
            in_string = (in_string + len(pieces) - 1) % 2
            if count > MAX_STRUCTURE:
                message = f"{what} has more than the limit of {MAX_STRUCTURE} arrays, objects and keys; send fewer"
                raise ApiError(413, message, code="body_too_large")


def _openers(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{") + data.count(b":")


def _int_if_whole(value: Any) -> Any:
    """Turn 64.0 into 64. JSON Schema counts it as an integer, and clients that keep settings as floats send it so."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value


def too_deep(value: Json) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        inside = (item for each in level for item in (each.values() if type(each) is dict else each))
        if not (level := [item for item in inside if type(item) is dict or type(item) is list]):
            return False
    return True


def _too_deep() -> ApiError:
    return invalid(None, f"the body is nested more than {MAX_NESTING} levels deep", "body_too_deep")


def typed(fields: Json, kind: type[T]) -> T:
    """Convert the fields to a struct, or raise an ApiError that names the bad field and its value."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        found = _VALIDATION_ERROR.fullmatch(str(error))
        reason, in_key, path = found.groups() if found else (str(error), None, "")
    reason = (reason[0].lower() + reason[1:200]).replace("`", "")
    if not path:
        missing = reason.rpartition(" ")[2]
        raise invalid(missing, f"the body needs the field {missing}", "missing_required_parameter")
    value: Any = fields
    for key, index in _PATH_STEP.findall(path):
        value = value[key or int(index)]
    param = path.strip(".").removesuffix("[...]")
    if in_key:
        raise invalid(param, f"a key of {param} is not valid: {reason}")
    if reason.startswith(("invalid enum value", "invalid value")) and (allowed := _allowed_values(kind, fields, path)):
        raise invalid(
            param, f"{param} is {shown(value)}, but must be {'one of ' * (len(allowed) > 1)}{', '.join(allowed)}"
        )
    raise invalid(param, f"{param} is {shown(value)}: {reason}")


def _allowed_values(kind: type, value: Any, path: str) -> list[str]:
    """The values that the field at a path may have, where its type lists them or it is the tag of a union."""
    types = _alternatives(inspect.type_info(kind))
    for key, index in _PATH_STEP.findall(path):
        inner: list[inspect.Type] = [it.item_type for it in types if isinstance(it, inspect.ListType) and index]
        for struct in (it for it in types if isinstance(it, inspect.StructType) and key):
            if struct.tag is not None and key == struct.tag_field:
                inner.append(inspect.LiteralType((struct.tag,)))
            elif struct.tag is None or value.get(struct.tag_field, struct.tag) == struct.tag:
                inner += [field.type for field in struct.fields if field.encode_name == key]
        types, value = [each for it in inner for each in _alternatives(it)], value[key or int(index)]
    return [*dict.fromkeys(str(each) for it in types if isinstance(it, inspect.LiteralType) for each in it.values)]


def _alternatives(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _alternatives(kind.type)
    return [each for it in kind.types for each in _alternatives(it)] if isinstance(kind, inspect.UnionType) else [kind]


def checked_metadata(metadata: Json | None) -> Json | None:
    """Return a body's metadata, or raise a 400 if it is too large."""
    if metadata and (size := len(msgspec.json.encode(metadata))) > MAX_METADATA_BYTES:
        raise invalid("metadata", f"metadata takes {size:,} bytes as JSON, and the limit is {MAX_METADATA_BYTES:,}")
    return metadata


def name_and_digest(fields: Json, request_id: str | None, idempotency_key: str | None) -> tuple[str | None, str]:
    """The id that the client chose, if any, and the digest that tells a retry from another request with that id."""
    name = request_id if idempotency_key is None else idempotency_key
    if name is None:
        return None, ""
    if request_id not in (None, name):
        raise invalid("request_id", "request_id and the Idempotency-Key header differ; send only one of them")
    if not is_request_id(name):
        raise invalid("request_id", f"the request's id is {shown(name)}, but an id has {REQUEST_ID_RULE}")
    digested = {field: value for field, value in fields.items() if field not in _NOT_DIGESTED}
    return name, hashlib.sha256(msgspec.json.encode(digested, order="sorted")).hexdigest()
