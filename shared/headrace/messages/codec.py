"""Encodes records as JSON, and decodes those of the format that this release reads."""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Struct

FORMAT = 1


class UnknownFormat(Exception):
    """A record that another release wrote. It is left as it is."""


class Damaged(UnknownFormat):
    """A record of this format that cannot be read. It must not stop a service, which would only meet it again."""


class _Versioned(Struct):
    format: int


class _Stored(Protocol):
    @property
    def format(self) -> int: ...


Record = TypeVar("Record", bound=_Stored)

encode = msgspec.json.Encoder().encode
_decoder_of: Callable[[type], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)


def decode(data: bytes, kind: type[Record]) -> Record:
    """Read a stored record. Raises Damaged if it is unreadable, and UnknownFormat if another release wrote it."""
    try:
        record: Record = _decoder_of(kind).decode(data)
        found: int | None = record.format
    except msgspec.DecodeError as error:
        found = _format_of(data)
        if found in (FORMAT, None):  # every release writes its format, so a record with none is broken
            raise Damaged(f"a stored {kind.__name__} record cannot be read: {error}") from error
    if found != FORMAT:
        raise UnknownFormat(f"a {kind.__name__} record has format {found}, and this release reads format {FORMAT}")
    return record


def _format_of(data: bytes) -> int | None:
    try:
        return msgspec.json.decode(data, type=_Versioned).format
    except msgspec.DecodeError:
        return None
