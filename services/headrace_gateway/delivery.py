"""Gives a client the answer to a request that it follows, whole or streamed."""

import asyncio
import logging
from contextlib import suppress

from headrace.broker import Full, Unavailable
from headrace.protocols import Reply
from headrace.protocols.openai.reply import error_body, failure
from headrace.requests.errors import EXPECTED, as_api_error
from headrace_gateway.answer.audio import audio_reply
from headrace_gateway.answer.position import SHORT
from headrace_gateway.answer.stream import Gap, Stream
from headrace_gateway.gateway import Gateway
from headrace_gateway.relay import Follower, Stopping
from headrace_gateway.wire import Wire, Write, json_response

log = logging.getLogger(__name__)

_FLUSH = 1 << 16  # bytes; the most that is written before the client has to keep up


async def deliver_whole(wire: Wire, follower: Follower, reply: Reply) -> None:
    settled = await wire.wait(follower.settled())
    assert settled.answer
    headers = {"X-Request-Id": reply.request.id}
    if settled.status == "failed":
        error = failure(settled.answer)
        await wire.reply(json_response(error_body(error), error.status, error.headers | headers))
    elif reply.shape.reply:
        await wire.reply(audio_reply(reply.shape.reply, settled.status, settled.answer.choices[0], headers))
    else:
        await wire.reply(json_response(await reply.whole(settled.answer), headers=headers))


async def deliver_stream(
    gateway: Gateway,
    wire: Wire,
    follower: Follower,
    reply: Reply,
    with_usage: bool,
    last_event: str | None,
    reconnects: bool = False,
) -> None:
    """Stream from `last_event` on. A client that `reconnects` hears no error when this gateway stops."""
    request = reply.request
    if short := SHORT.fullmatch(last_event or ""):
        trail, length = await gateway.broker.trail(request.uid, short[1]) or b"", int(short[2])
        if 0 < length <= len(trail) and trail[length : length + 1] in b"_":  # or else it is refused as it stands
            last_event = trail[:length].decode()
    stream = Stream(reply, with_usage, last_event)

    async def pump(write: Write) -> None:
        try:
            await _relay(gateway, follower, stream, write)
        except Exception as error:
            if not isinstance(error, EXPECTED):
                log.error("the stream of request %s failed with %s", request.id, type(error).__name__)
                log.debug("the cause of that failure", exc_info=True)
            if not (reconnects and isinstance(error, Stopping)):
                await write(reply.error_event(as_api_error(error)))

    await wire.stream(pump, {"X-Request-Id": request.id}, gateway.settings.keep_alive_seconds, lambda: follower.warning)


async def _relay(gateway: Gateway, follower: Follower, stream: Stream, write: Write) -> None:
    while not stream.over:
        pending = bytearray()
        try:
            for news in await follower.news():
                for event in stream.events(news):
                    pending += event
                    if len(pending) >= _FLUSH:
                        await write(await _resumable(gateway, stream, bytes(pending)))
                        await asyncio.sleep(0)  # a long replay must not hold up other streams
                        pending.clear()
                if stream.over:
                    break
        except Gap:
            follower.resync()
        if pending:
            await write(await _resumable(gateway, stream, bytes(pending)))


async def _resumable(gateway: Gateway, stream: Stream, events: bytes) -> bytes:
    """These events, once any gateway could go on from the id of each."""
    position = stream.position
    if not position.trail:
        return events
    with suppress(Full, Unavailable):
        if await gateway.broker.keep_trail(
            stream.reply.request.uid, position.trail_name.decode(), bytes(position.trail)
        ):
            position.trail_is_stored()
            return events
    return position.spell_out(events)
