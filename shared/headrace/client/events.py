"""Reads a request's server-sent events, over as many connections as it takes."""

import json
from collections.abc import Callable, Iterator

from headrace.client.errors import ApiError
from headrace.client.replies import Chunk, read_chunks


class Events:
    """Parses a stream. An event counts only once it is whole, so one that was cut short is simply sent again."""

    def __init__(self, request_id: str, warn: Callable[[str], None]) -> None:
        self.done = False
        self._warn = warn
        self._request_id = request_id
        self._last_id = b""
        self._line = bytearray()
        self._data: list[bytes] = []
        self._id = b""

    def connect(self) -> dict[str, str]:
        """Drop any partial event, and return the headers that continue the stream on a new connection."""
        self._line, self._data, self._id = bytearray(), [], self._last_id
        return {"Last-Event-ID": self._last_id.decode()} if self._last_id else {}

    def feed(self, data: bytes) -> Iterator[Chunk]:
        # Bytes, since splitting text into lines would also split at a U+2028 inside the JSON.
        first, *rest = data.split(b"\n")
        self._line += first
        for following in rest:
            line, self._line = bytes(self._line).removesuffix(b"\r"), bytearray(following)
            name, _, value = line.partition(b":")
            if not line:
                yield from self._dispatch()
            elif name == b"data":
                self._data.append(value.removeprefix(b" "))
            elif name == b"id":
                self._id = value.removeprefix(b" ")
            elif not name and b" " in value.strip():  # a comment of several words is a warning; a keep-alive has one
                self._warn(value.strip().decode(errors="replace"))

    def _dispatch(self) -> list[Chunk]:
        data, self._data, self._last_id = b"\n".join(self._data), [], self._id
        self.done = self.done or data == b"[DONE]"
        if self.done or not data:
            return []
        event = json.loads(data)
        if error := event.get("error"):
            raise ApiError(error["message"], self._request_id, 200, error.get("code"))
        return read_chunks(event)
