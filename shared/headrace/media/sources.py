"""Gets a file's bytes from a data URL, or from a host that the operator has allowed. Never from a local path."""

import asyncio
import binascii
from collections.abc import Sequence
from functools import cache
from urllib.parse import unquote_to_bytes

import httpx

from headrace.media import BadMedia, TooLarge
from headrace.settings.common import refusal_reason

_REDIRECTS = 5
_SECONDS = 30  # for a whole download
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")

_certificates = cache(httpx.create_ssl_context)


async def receive(url: str, hosts: Sequence[str], most_bytes: int) -> bytes:
    scheme = url[:6].partition(":")[0].lower()
    if scheme == "data":
        return await asyncio.to_thread(_inline, url, most_bytes)
    if scheme not in ("http", "https"):
        raise BadMedia("it must be a data: URL or an http(s) URL; the server reads no local path", "invalid_media_url")
    try:
        async with asyncio.timeout(_SECONDS):
            return await _download(url, hosts, most_bytes)
    except TimeoutError:
        raise _unfetched(f"it took more than {_SECONDS} seconds") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise _unfetched(type(error).__name__) from None


def from_base64(text: str, most_bytes: int) -> bytes:
    """Decode base64 of either alphabet, with or without line breaks and padding."""
    letters = text.encode(errors="replace").translate(_TO_STANDARD, b" \t\r\n").rstrip(b"=")
    check_size(len(letters) * 3 // 4, most_bytes)
    try:
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except binascii.Error:
        raise BadMedia("its data is not valid base64") from None


def check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise TooLarge(f"the file has at least {size:,} bytes", f"{most_bytes:,}", "--max-media-bytes")


def _inline(url: str, most_bytes: int) -> bytes:
    """Decode a data URL. The type that it states is ignored: clients often get it wrong, and the bytes tell."""
    header, comma, data = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise BadMedia("a data URL must look like data:image/png;base64,DATA", "invalid_media_url")
    return from_base64(unquote_to_bytes(data).decode(errors="replace") if "%" in data else data, most_bytes)


async def _download(url: str, hosts: Sequence[str], most_bytes: int) -> bytes:
    headers = {"Accept-Encoding": "identity", "User-Agent": "headrace"}  # nothing is inflated past the limit
    for hop in range(_REDIRECTS + 1):
        if why := refusal_reason(url, hosts, "--media-hosts"):
            raise BadMedia(f"it redirects to a URL that is refused: {why}" if hop else why, "media_url_not_allowed")
        async with (
            httpx.AsyncClient(verify=_certificates(), trust_env=False, timeout=_SECONDS) as client,
            client.stream("GET", url, headers=headers) as reply,
        ):
            if reply.next_request:
                url = str(reply.next_request.url)
                continue
            if reply.status_code != 200:
                raise _unfetched(f"the host answered {reply.status_code}")
            check_size(int(reply.headers.get("content-length", 0)), most_bytes)
            data = bytearray()
            async for chunk in reply.aiter_raw():
                data += chunk
                check_size(len(data), most_bytes)
            return bytes(data)
    raise _unfetched(f"it redirects more than {_REDIRECTS} times")


def _unfetched(why: str) -> BadMedia:
    return BadMedia(f"it could not be fetched: {why}", "media_not_fetched")
