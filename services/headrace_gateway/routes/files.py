"""The routes for files: a batch's input, and its output."""

import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Annotated, Generic, Literal, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from msgspec import Struct

from headrace.broker import Unavailable
from headrace.messages.batches import FILE_ID, File, content_of, ordered_id
from headrace.requests.errors import ApiError, invalid, shown
from headrace_gateway.gateway import Gateway
from headrace_gateway.openapi import described
from headrace_gateway.routes.context import admit
from headrace_gateway.upload import Multipart, boundary_of, least_size, read_form
from headrace_gateway.wire import json_response

router = APIRouter(tags=["files"])


class Identified(Struct):
    id: str


class FileObject(Identified, kw_only=True):
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class Deleted(Identified):
    object: Literal["file"] = "file"
    deleted: bool = True


T = TypeVar("T", bound=Identified)


class Listing(Struct, Generic[T]):
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool
    object: Literal["list"] = "list"


def listing(found: Sequence[T], limit: int) -> Listing[T]:
    """Make a page of `limit` items. The caller fetches one more than that, to show whether another page follows."""
    data = list(found[:limit])
    return Listing(data, data[0].id if data else None, data[-1].id if data else None, len(found) > limit)


_PURPOSES = ("batch", "user_data")
_FIELDS = {
    "file": {"type": "string", "contentMediaType": "application/octet-stream"},
    "purpose": {"enum": _PURPOSES},
    "expires_after[seconds]": {"type": "integer", "minimum": 1},
}
_FORM = {"multipart/form-data": {"schema": {"type": "object", "required": ["file", "purpose"], "properties": _FIELDS}}}
_UPLOAD = described(FileObject)
_UPLOAD["openapi_extra"]["requestBody"] = {"required": True, "content": _FORM}


@router.post("/v1/files", **_UPLOAD)
async def upload_file(request: Request) -> Response:
    """Store a file. It is answered once the file would survive a power cut."""
    gateway, tenant = admit(request)
    batch_store, limit, id = gateway.broker.batch_store, gateway.settings.max_file_bytes, ordered_id(FILE_ID)
    boundary = boundary_of(request, limit)
    await batch_store.reserve_file(id)
    try:
        async with gateway.files.writing(content_of(id), least_size(request)) as writer:
            form = await read_form(request, boundary, writer, limit)
        now, purpose = time.time(), _purpose(form)
        expires, name = now + _lifetime(form, gateway), form.filename or "upload"
        file = File(id=id, tenant=tenant, name=name, purpose=purpose, size=writer.size, created=now, expires=expires)
        if not await batch_store.add_file(file):
            raise ApiError(408, "the upload took more than a day; send it again")
    except Exception:
        with suppress(Unavailable):  # its reservation then runs out
            await batch_store.delete_file(id)
        raise
    return json_response(_file_object(file))


@router.get("/v1/files", **described(Listing[FileObject]))
async def list_files(
    request: Request,
    purpose: Annotated[str | None, Query(max_length=64)] = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    order: Literal["asc", "desc"] = "desc",
    after: Annotated[str, Query(max_length=64, description="A page's `last_id`.")] = "",
) -> Response:
    """The tenant's files."""
    gateway, tenant = admit(request)
    files = await gateway.broker.batch_store.files(tenant, purpose, after, order == "desc", limit + 1)
    return json_response(listing([_file_object(file) for file in files], limit))


@router.get("/v1/files/{id}", **described(FileObject))
async def get_file(request: Request, id: str) -> Response:
    """A file's name, size and expiry."""
    return json_response(_file_object(await found_file(*admit(request), id)))


@router.get("/v1/files/{id}/content", **described())
async def get_file_content(request: Request, id: str) -> Response:
    """A file's bytes."""
    gateway, tenant = admit(request)
    file = await found_file(gateway, tenant, id)
    chunks = gateway.files.chunks(content_of(id), file.size)
    first = await anext(chunks, b"")  # so that a store that fails is an error, and not a reply cut short

    async def content() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    headers = {
        "Content-Length": str(file.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(content(), headers=headers, media_type="application/octet-stream")


@router.delete("/v1/files/{id}", **described(Deleted))
async def delete_file(request: Request, id: str) -> Response:
    """Delete a file. A batch that is reading it goes on to its end."""
    gateway, tenant = admit(request)
    await found_file(gateway, tenant, id)
    await gateway.broker.batch_store.delete_file(id)
    return json_response(Deleted(id))


async def found_file(gateway: Gateway, tenant: str, id: str, param: str = "id") -> File:
    """Find the tenant's file, or raise a 404. Another tenant's is as unknown as one that never was."""
    file = await gateway.broker.batch_store.file(id) if re.fullmatch(rf"{FILE_ID}[0-9a-f]{{1,64}}", id) else None
    if file is None or file.tenant != tenant:
        raise no_file(id, param)
    return file


def no_file(id: str, param: str) -> ApiError:
    message = f"there is no file {shown(id)}; it may have expired or been deleted"
    return ApiError(404, message, param=param, code="file_not_found")


def _file_object(file: File) -> FileObject:
    created, expires = int(file.created), int(file.expires)
    return FileObject(
        id=file.id, bytes=file.size, created_at=created, expires_at=expires, filename=file.name, purpose=file.purpose
    )


def _purpose(form: Multipart) -> str:
    purpose = form.text("purpose")
    if purpose is None:
        raise invalid("purpose", "the form needs the field purpose", "missing_required_parameter")
    if purpose not in _PURPOSES:
        raise invalid("purpose", f"purpose is {shown(purpose)}, but must be {' or '.join(_PURPOSES)}")
    return purpose


def _lifetime(form: Multipart, gateway: Gateway) -> int:
    seconds, longest = form.text("expires_after[seconds]"), gateway.settings.file_retention_seconds
    if form.text("expires_after[anchor]") not in (None, "created_at"):
        raise invalid("expires_after.anchor", "expires_after.anchor must be created_at")
    if seconds is not None and not (re.fullmatch(r"[0-9]{1,12}", seconds) and 1 <= int(seconds) <= longest):
        message = f"expires_after.seconds is {shown(seconds)}, but must be a whole number from 1 to {longest}"
        raise invalid("expires_after.seconds", message)
    return int(seconds or longest)
