"""The messages between a worker and the processes that run users' code, as lines of JSON on a socket."""

import asyncio
import socket
from typing import Self

import msgspec
from msgspec import Struct

from headrace.call_record import CallRecord
from headrace.messages import TaskCard, encode

_LONGEST_LINE = 1 << 30  # the limits on a job's input and journal come first


class Loaded(Struct, tag=True):
    """From the host, once it has imported the modules."""

    cards: list[TaskCard]


class Start(Struct, tag=True):
    """The first message to a job's process."""

    task: str
    input: str  # JSON
    job: str
    records: list[CallRecord]
    beat_seconds: float


class Alive(Struct, tag=True):
    """From a job's process: its event loop still turns."""

    pid: int


class Ask(Struct, tag=True):
    call: CallRecord
    body: str
    stream: bool


class Store(Struct, tag=True):
    call: CallRecord


class Stored(Struct, tag=True):
    """The reply to `Ask` and to `Store`."""

    call: CallRecord


class Done(Struct, tag=True):
    output: str  # JSON


class Failed(Struct, tag=True):
    message: str
    traceback: str = ""  # where the code raised something other than `TaskError`


Message = Loaded | Start | Alive | Ask | Store | Stored | Done | Failed

_decode = msgspec.json.Decoder(Message).decode


def line_of(message: Message) -> bytes:
    return encode(message) + b"\n"


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=_LONGEST_LINE))

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(line_of(message))

    async def receive(self) -> Message | None:
        """The next message, or None once the other side has gone."""
        try:
            message: Message = _decode(await self._reader.readuntil())
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return message

    async def flush(self) -> None:
        """Close the link once all that was sent has left."""
        self._writer.close()
        await self._writer.wait_closed()

    def close(self) -> None:
        self._writer.transport.abort()
