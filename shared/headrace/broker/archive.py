"""The operations on finished requests: deleting them, and moving them to packs, which are files in the file store.

`scripts/archive/prelude.lua` lists their keys. The caller reads and writes the files.
"""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import msgspec

from headrace.broker.redis_client import Argument, RedisClient
from headrace.messages import Damaged, UnknownFormat

Fields = dict[bytes, bytes]  # a request's hash, with its cancellation under `cancel`
Deletion = Literal["deleted", "unknown", "open", "settling"]
ReadFile = Callable[[str, int, int], Awaitable[bytes]]  # takes a file's id, a start and an end

STORE_ID = "store-id"  # a file of random bytes, by which services can tell that they have the same file store


class Packed(NamedTuple):
    """A request as a pack holds it."""

    uid: bytes
    data: bytes
    trail_bytes: int = 0  # when it was read


@dataclass(frozen=True)
class Contents:
    """What is to go into a new pack."""

    requests: list[Packed]
    settled: bytes  # the times of its last request, as Redis gave them
    expires: bytes
    source: bytes = b""  # the pack that they come from, if not from Redis


def pack_file(pack: str) -> str:
    """Return the id of a pack's file."""
    return f"answers-{pack}"


class Archive:
    """Deletes finished requests, and moves them to packs. Each operation is atomic and safe to repeat."""

    def __init__(self, client: RedisClient) -> None:
        self.read_file: ReadFile | None = None  # set by a gateway
        self._client = client

    async def fields(self, uid: str) -> Fields:
        """Read a request from its pack. Empty unless it has been moved."""
        place = await self._run("locate", uid)
        while place:
            assert self.read_file, "only a gateway reads moved requests"
            pack, start, length = place
            try:
                data = await self.read_file(pack_file(pack.decode()), int(start), int(start) + int(length))
            except Exception:
                tried, place = place, await self._run("locate", uid)
                if place == tried:  # or else its pack was written again meanwhile
                    raise
            else:
                return await asyncio.to_thread(_unpacked, data)
        return {}

    async def delete(self, tenant: str, id: str) -> Deletion:
        """Delete a request if it has settled. It reads neither the record nor the pack, so both may be damaged."""
        if not (uid := await self._run("named", tenant, id)):  # a repeat by name could hit the name's next request
            return "unknown"
        outcome = (await self._run("delete", uid, confirm=True)).decode()
        if outcome == "foreign":
            raise UnknownFormat("the request was stored in a format that this release does not read")
        return cast(Deletion, outcome)

    async def reconcile(self, thorough: bool = False) -> None:
        """Take account of what an earlier release has settled. Unless `thorough`, only if the counts show any."""
        cursor = 0
        while cursor := int(await self._run("reconcile", cursor, int(thorough))):
            pass

    async def kept_bytes(self) -> int:
        """About how much of Redis's memory the finished requests take, apart from those that have been moved."""
        key = f"{self._client.prefix}kept-bytes"
        return int(await self._client.command(lambda redis: redis.hget(key, "total")) or 0)

    async def oldest(self, span_seconds: float) -> Contents | None:
        """Read a pack's worth of the oldest finished requests, all of which expire within this span."""
        if not (reply := await self._run("oldest", round(span_seconds * 1000))):
            return None
        settled, expires, rows = reply
        return Contents(await asyncio.to_thread(lambda: [_packed(*row) for row in rows]), settled, expires)

    async def to_rewrite(self, read_file: ReadFile) -> Contents | None:
        """Read what is left of any pack from which a request has been deleted."""
        if not (reply := await self._run("to_rewrite")):
            return None
        pack, settled, expires, rows = reply
        places = {uid: slice(int(start), int(start) + int(length)) for uid, start, length in rows}
        data = await read_file(pack_file(pack.decode()), 0, max(place.stop for place in places.values()))
        return Contents([Packed(uid, data[place]) for uid, place in places.items()], settled, expires, pack)

    async def move(self, contents: Contents, pack: str) -> int:
        """Point requests to the pack whose file now holds these contents. Returns how many it moved."""
        arguments: list[Argument] = [pack, contents.source, contents.settled, contents.expires]
        start = 0
        for request in contents.requests:
            arguments += (request.uid, request.trail_bytes, start, len(request.data))
            start += len(request.data)
        return int(await self._run("move", *arguments))

    async def _run(self, script: str, *arguments: Argument, confirm: bool = False) -> Any:
        return await self._client.run(f"archive/{script}", *arguments, confirm=confirm)


def _packed(uid: bytes, trail_bytes: int, cancellation: bytes, flat: list[bytes]) -> Packed:
    fields = dict(zip(flat[::2], flat[1::2], strict=True)) | {b"cancel": cancellation}
    return Packed(uid, zlib.compress(msgspec.msgpack.encode(fields), 1), trail_bytes)


def _unpacked(data: bytes) -> Fields:
    try:
        return msgspec.msgpack.decode(zlib.decompress(data), type=Fields)
    except (zlib.error, msgspec.DecodeError) as error:
        raise Damaged(f"the request's record in the file store cannot be read: {error}") from error
