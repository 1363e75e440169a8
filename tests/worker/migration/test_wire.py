"""Frames arrive whole, in order and from a holder of the key, or not at all."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

import pytest

from headrace.messages import Endpoint
from headrace_worker.engine.interface import Label, MoveError
from headrace_worker.migration.wire import Channel, Offer, Open, Pages
from rig.stack import PATIENCE

KEY = b"k" * 32
OPEN, PAGES = Open("compatibility", "lane", "job:0", False), Pages([Label(b"parent", (1, 2))], (0, 4))
Connect = Callable[..., Awaitable[tuple[Channel, Channel]]]


@pytest.fixture
async def connect() -> AsyncIterator[Connect]:
    accepted: asyncio.Queue[Channel] = asyncio.Queue()
    channels: list[Channel] = []

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer, PATIENCE)
        await channel.accept(KEY)
        accepted.put_nowait(channel)

    async def both_ends(key: bytes = KEY) -> tuple[Channel, Channel]:
        sender = await Channel.connect(Endpoint(*server.sockets[0].getsockname(), key), PATIENCE)
        channels.extend((sender, await accepted.get()))
        return channels[-2], channels[-1]

    server = await asyncio.start_server(accept, "127.0.0.1", 0)
    yield both_ends
    server.close()
    for channel in channels:
        channel.close()


async def frame_of(channel: Channel, monkeypatch: pytest.MonkeyPatch) -> bytes:
    """The next frame, which is not sent."""
    parts: list[bytes] = []
    monkeypatch.setattr(channel._writer, "writelines", parts.extend)
    await channel.send(PAGES, lambda: memoryview(b"keys and values"))
    return b"".join(parts)


async def test_a_wrong_key_is_refused(connect: Connect) -> None:
    sender, receiver = await connect(b"x" * 32)
    await sender.send(OPEN)
    with pytest.raises(MoveError, match="does not have the key"):
        await receiver.receive()


async def test_a_damaged_page_is_refused(connect: Connect, monkeypatch: pytest.MonkeyPatch) -> None:
    sender, receiver = await connect()
    sender._writer.write((await frame_of(sender, monkeypatch)).replace(b"keys", b"kays"))
    with pytest.raises(MoveError, match="damaged"):
        await receiver.receive()


async def test_a_frame_is_good_once_and_on_its_own_connection(
    connect: Connect, monkeypatch: pytest.MonkeyPatch
) -> None:
    (sender, receiver), (other_sender, other_receiver) = await connect(), await connect()
    frame = await frame_of(sender, monkeypatch)
    sender._writer.write(frame * 2)
    other_sender._writer.write(frame)
    assert await receiver.receive() == (PAGES, b"keys and values")
    for channel in (receiver, other_receiver):
        with pytest.raises(MoveError, match="damaged"):
            await channel.receive()


async def test_a_long_frame_needs_a_short_one_before_it(connect: Connect) -> None:
    offer = Offer([Label(b"parent", tuple(range(16)))] * 1000, 0)
    sender, receiver = await connect()
    await sender.send(offer)
    with pytest.raises(MoveError, match="too long"):
        await receiver.receive()
    sender, receiver = await connect()
    await sender.send(OPEN)
    await sender.send(offer)
    assert [await receiver.expect(Open), await receiver.expect(Offer)] == [OPEN, offer]


async def test_silence_ends_a_wait(connect: Connect) -> None:
    _, receiver = await connect()
    receiver.seconds = 0.01
    with pytest.raises(TimeoutError):
        await receiver.receive()
