"""Reads a multipart form as it arrives, and passes its one file straight on to the file store."""

from dataclasses import dataclass, field

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from headrace.files import Writer
from headrace.requests.errors import ApiError, invalid

_OTHER_BYTES = 1 << 16  # for all of a form but its file


@dataclass
class Multipart:
    filename: str | None = None
    fields: dict[str, bytearray] = field(default_factory=dict)

    def text(self, name: str) -> str | None:
        return self.fields[name].decode(errors="replace") if name in self.fields else None


def boundary_of(request: Request, limit: int) -> bytes:
    """Return the form's boundary, or refuse an upload that its headers already rule out."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise invalid(None, "the body must be multipart/form-data, with the field file")
    if least_size(request) > limit:
        raise _too_large(limit)
    return options[b"boundary"]


def least_size(request: Request) -> int:
    """Return the fewest bytes that the form's file can have, going by the headers."""
    return max(int(request.headers.get("content-length", 0)) - _OTHER_BYTES, 0)


async def read_form(request: Request, boundary: bytes, writer: Writer, limit: int) -> Multipart:
    reader, size = _Reader(), 0
    try:
        parser = reader.parser(boundary)
        async for chunk in request.stream():
            parser.write(chunk)
            await writer.write(reader.take())
            if writer.size > limit:
                raise _too_large(limit)
            if (size := size + len(chunk)) - writer.size > _OTHER_BYTES:
                message = f"the form has more than {_OTHER_BYTES} bytes beside its file"
                raise ApiError(413, message, code="body_too_large")
    except FormParserError as error:
        raise invalid(None, f"the body is not a valid multipart form: {error}") from None
    if not reader.ended:
        raise invalid(None, "the multipart form ends before its last boundary")
    if reader.form.filename is None:
        raise invalid("file", "the form needs the field file", "missing_required_parameter")
    return reader.form


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"the file has more than {limit} bytes, which is the limit; split it", code="file_too_large")


class _Reader:
    def __init__(self) -> None:
        self.form = Multipart()
        self.ended = False
        self._file = bytearray()
        self._name, self._value, self._target = bytearray(), bytearray(), bytearray()

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_part_begin": lambda: setattr(self, "_target", bytearray()),
                "on_header_field": lambda data, start, end: self._name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._header,
                "on_part_data": lambda data, start, end: self._target.extend(data[start:end]),
                "on_end": lambda: setattr(self, "ended", True),
            },
        )

    def take(self) -> bytes:
        """Return the file's bytes that have come since the last call."""
        data = bytes(self._file)
        self._file.clear()
        return data

    def _header(self) -> None:
        if self._name.lower() == b"content-disposition":
            _, options = parse_options_header(bytes(self._value))
            name = options.get(b"name", b"").decode(errors="replace")
            if name != "file":
                self._target = self.form.fields[name] = bytearray()
            elif self.form.filename is not None:
                raise invalid("file", "the form has more than one file; upload each by itself")
            else:
                self.form.filename = options.get(b"filename", b"upload").decode(errors="replace")[:255]
                self._target = self._file
        self._name, self._value = bytearray(), bytearray()
