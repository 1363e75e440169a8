"""The connection between two workers: typed frames, each authenticated, in order, and under a deadline.

The receiver sends a greeting and a nonce, and the sender a nonce. Those and the receiver's key give the connection's
key. A frame is two lengths, a message, a payload, and an HMAC-SHA256 of these, of its direction and of its number.
"""

import asyncio
import hmac
import secrets
import struct
from collections.abc import Callable
from typing import Self, TypeVar

import msgspec
from msgspec import Struct, field

from headrace.broker.records import LeaseTransfer
from headrace.messages import Endpoint, Move
from headrace_worker.engine.interface import Label, MoveError

T = TypeVar("T")

BUFFER_BYTES = 2 << 20
_GREETING = b"headrace pages 1\n"
_NONCE_BYTES, _MAC_BYTES = 16, 32
_LENGTHS = struct.Struct("!II")
_LONGEST_FIRST, _LONGEST = 4096, 1 << 28  # until its first frame is checked, the other side may be anyone

FAILURES = (MoveError, OSError, EOFError)  # a timeout is an OSError


class Open(Struct, tag=True):
    compatibility: str = field(name="kin")
    lane: str
    ref: str
    draining: bool


class Offer(Struct, tag=True):
    """Asks for room for these pages, and for `spare` more that will come unannounced."""

    labels: list[Label]
    spare: int


class Pages(Struct, tag=True):
    """The payload is these layers of each page."""

    labels: list[Label]
    layers: tuple[int, int]


class Cut(Struct, tag=True):
    transfer: LeaseTransfer = field(name="baton")
    kind: Move


class Reply(Struct, tag=True):
    """The receiver's answer to an Offer or a Cut."""

    refusal: str = ""
    lacking: list[bool] = []


Message = Open | Offer | Pages | Cut | Reply
_decode = msgspec.msgpack.Decoder(Message).decode


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float) -> None:
        self.seconds = seconds  # for each frame
        self._reader, self._writer = reader, writer
        self._keys = b"", b""  # for what is sent, and for what is received
        self._sent = self._received = 0

    @classmethod
    async def connect(cls, endpoint: Endpoint, seconds: float) -> Self:
        async with asyncio.timeout(seconds):
            channel = cls(*await asyncio.open_connection(endpoint.host, endpoint.port, limit=BUFFER_BYTES), seconds)
        try:
            async with asyncio.timeout(seconds):
                if await channel._reader.readexactly(len(_GREETING)) != _GREETING:
                    raise MoveError("what listens there is not a worker of this release")
                theirs, ours = await channel._reader.readexactly(_NONCE_BYTES), secrets.token_bytes(_NONCE_BYTES)
            channel._write(ours)
        except BaseException:
            channel.close()
            raise
        channel._keys = _keys(endpoint.key, theirs + ours)
        return channel

    async def accept(self, key: bytes) -> None:
        ours = secrets.token_bytes(_NONCE_BYTES)
        self._write(_GREETING, ours)
        async with asyncio.timeout(self.seconds):
            self._keys = _keys(key, ours + await self._reader.readexactly(_NONCE_BYTES))[::-1]

    async def send(self, message: Message, payload: Callable[[], memoryview] | None = None) -> None:
        """Send one frame. Its payload is fetched and signed on a thread."""
        head, number = msgspec.msgpack.encode(message), self._sent
        self._sent += 1

        def frame() -> list[bytes | memoryview]:
            data = payload() if payload else b""
            parts: list[bytes | memoryview] = [_LENGTHS.pack(len(head), len(data)), head, data]
            return [*parts, _mac(self._keys[0], number, parts)]

        self._write(*(await asyncio.to_thread(frame) if payload else frame()))
        async with asyncio.timeout(self.seconds):
            await self._writer.drain()

    async def receive(self) -> tuple[Message, bytes]:
        number = self._received
        self._received += 1
        async with asyncio.timeout(self.seconds):
            lengths = await self._reader.readexactly(_LENGTHS.size)
            sizes = _LENGTHS.unpack(lengths)
            if sum(sizes) > (_LONGEST if self._sent or number else _LONGEST_FIRST):
                raise MoveError(f"a frame of {sum(sizes)} bytes is too long")
            head, data, mac = [await self._reader.readexactly(size) for size in (*sizes, _MAC_BYTES)]
        signed = self._keys[1], number, [lengths, head, data]
        if not hmac.compare_digest(mac, await asyncio.to_thread(_mac, *signed) if data else _mac(*signed)):
            raise MoveError("a frame was damaged, or its sender does not have the key")
        try:
            return _decode(head), data
        except msgspec.DecodeError as error:
            raise MoveError(f"a frame cannot be read: {error}") from error

    async def expect(self, kind: type[T]) -> T:
        message, _ = await self.receive()
        if not isinstance(message, kind):
            raise MoveError(f"{type(message).__name__} came in the place of {kind.__name__}")
        return message

    def close(self) -> None:
        """Close the connection, dropping whatever a silent peer has not taken."""
        transport = self._writer.transport
        if not transport.is_closing():
            transport.abort() if transport.get_write_buffer_size() else transport.close()

    def _write(self, *parts: bytes | memoryview) -> None:
        if self._writer.is_closing():  # uvloop would raise RuntimeError
            raise MoveError("the connection was closed")
        self._writer.writelines(parts)


def _keys(key: bytes, nonces: bytes) -> tuple[bytes, bytes]:
    return hmac.digest(key, b"sender" + nonces, "sha256"), hmac.digest(key, b"receiver" + nonces, "sha256")


def _mac(key: bytes, number: int, parts: list[bytes | memoryview] | list[bytes]) -> bytes:
    mac = hmac.new(key, number.to_bytes(8), "sha256")
    for part in parts:
        mac.update(part)
    return mac.digest()
