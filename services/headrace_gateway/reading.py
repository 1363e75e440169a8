"""Reads a request's body, within bounds."""

from typing import TypeVar

from starlette.requests import Request

from headrace.protocols.openai.parsing import fields_of, typed
from headrace.requests.errors import ApiError
from headrace.requests.offload import SMALL, computed

T = TypeVar("T")


async def read(request: Request, limit: int) -> bytes:
    size, parts = int(request.headers.get("content-length", 0)), []
    if size <= limit:
        size = 0
        async for part in request.stream():
            parts.append(part)
            if (size := size + len(part)) > limit:
                break
    if size > limit:
        message = f"the body has at least {size} bytes, and the limit is {limit}; send fewer or shorter prompts"
        raise ApiError(413, message, code="body_too_large")
    return b"".join(parts)


async def read_as(request: Request, limit: int, kind: type[T]) -> T:
    data = await read(request, limit)
    return await computed(lambda: typed(fields_of(data), kind), long=len(data) > SMALL)
