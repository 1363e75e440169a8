"""Makes the parts of a message from files. They are read here, since the server reads no path."""

import base64
import mimetypes
import os
from pathlib import Path
from typing import Any, BinaryIO, Literal

from headrace.client.sound import Sound

Source = str | os.PathLike[str] | bytes | BinaryIO  # a path, a URL, a file's bytes, or an open file
Detail = Literal["auto", "low", "high"]


def image(source: Source, *, detail: Detail | None = None) -> dict[str, Any]:
    """A picture, for a message's `content`. With `detail="low"` it costs the fewest tokens."""
    return _part("image_url", source, detail)


def video(source: Source, *, detail: Detail | None = None) -> dict[str, Any]:
    """A video, for a message's `content`."""
    return _part("video_url", source, detail)


def recording(source: Source | Sound) -> dict[str, Any]:
    """A recording, for a message's `content`."""
    data = url_or_bytes(source)
    data = data if isinstance(data, str) else base64.b64encode(data).decode()
    return {"type": "input_audio", "input_audio": {"data": data}}


def url_or_bytes(source: Source | Sound) -> str | bytes:
    """Return a URL as it is, and any other source as the file's bytes."""
    if isinstance(source, Sound):
        return source.as_file()
    if isinstance(source, str | os.PathLike):
        return source if isinstance(source, str) and is_url(source) else Path(source).expanduser().read_bytes()
    return source if isinstance(source, bytes) else source.read()


def user(*content: str | dict[str, Any]) -> dict[str, Any]:
    """A user's message of texts and parts, in the order given."""
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return {"role": "user", "content": parts}


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://", "data:"))


def _part(kind: str, source: Source, detail: Detail | None) -> dict[str, Any]:
    return {"type": kind, kind: {"url": _url_of(source), **({"detail": detail} if detail else {})}}


def _url_of(source: Source) -> str:
    if isinstance(data := url_or_bytes(source), str):
        return data
    kind = mimetypes.guess_type(source)[0] if isinstance(source, str | os.PathLike) else None
    return f"data:{kind or 'application/octet-stream'};base64,{base64.b64encode(data).decode()}"
