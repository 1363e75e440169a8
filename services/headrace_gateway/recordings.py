"""Reads the form in which a recording is uploaded."""

import asyncio
import hashlib
import io

from starlette.requests import Request

from headrace.files import Writer
from headrace.protocols.openai.bodies import Json, TranscriptionBody
from headrace.protocols.openai.parsing import Parsed, parse_fields
from headrace.requests.errors import ApiError, invalid, shown
from headrace_gateway.upload import boundary_of, read_form

_NUMBERS = {"temperature": float, "deadline_seconds": float, "seed": int}


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/")


async def read_recording(request: Request, limit: int) -> Parsed:
    """As the JSON body that says the same, with the file's hash in the file's place."""
    writer = Writer(file := io.BytesIO())
    try:
        form = await read_form(request, boundary_of(request, limit), writer, limit)
    except ApiError as error:
        if error.code != "file_too_large":
            raise
        raise ApiError(413, f"{error} (--max-media-bytes)", param="file", code="media_too_large") from None
    await writer.flush()
    data = file.getvalue()
    fields: Json = {}
    for name in form.fields:
        if text := form.text(name):
            fields[name.removesuffix("[]")] = text.split(",") if name.endswith("[]") else _value(name, text)
    fields["file"] = (await asyncio.to_thread(hashlib.sha256, data)).hexdigest()
    return parse_fields(fields, len(data), TranscriptionBody, request.headers.get("idempotency-key"), data)


def _value(name: str, text: str) -> object:
    if name == "stream":
        return text.lower() not in ("false", "0")
    if name == "timestamp_granularities":
        return text.split(",")
    try:
        return _NUMBERS.get(name, str)(text)
    except ValueError:
        raise invalid(name, f"{name} is {shown(text)}, which is not a number") from None
