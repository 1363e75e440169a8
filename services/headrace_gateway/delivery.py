"""Gives a client the answer to a request that it follows, whole or streamed."""

import asyncio
import logging
from contextlib import suppress

from starlette.responses import Response

from headrace.broker import Full, Unavailable
from headrace.protocols import Reply
from headrace.protocols.openai.reply import failure
from headrace.requests.errors import EXPECTED, NO_RETRY, ApiError, as_api_error
from headrace_gateway.answer.audio import audio_reply
from headrace_gateway.answer.position import SHORT
from headrace_gateway.answer.stream import Gap, Stream
from headrace_gateway.gateway import Gateway
from headrace_gateway.outbox import PIECE, Outbox
from headrace_gateway.relay import Follower, Stopping
from headrace_gateway.wire import Wire, json_response

log = logging.getLogger(__name__)


async def deliver_whole(wire: Wire, follower: Follower, reply: Reply) -> None:
    response = await wire.wait(_whole(follower, reply))
    follower.end_turn()
    await wire.reply(response)


async def _whole(follower: Follower, reply: Reply) -> Response:
    settled = await follower.settled()
    assert settled.answer
    headers = _id_headers(reply.request.id)
    if settled.status == "failed":
        error = failure(settled.answer)
        error.headers |= headers
        raise error
    if reply.shape.reply and settled.status != "completed":  # only a completion can say that it is cut short
        why = "was aborted" if settled.status == "aborted" else "was not answered within its deadline_seconds"
        raise ApiError(409, f"the request {why}", code=f"request_{settled.status}", headers=headers | NO_RETRY)
    if reply.shape.reply and not reply.shape.is_pooled:
        return audio_reply(reply.shape.reply, settled.answer.choices[0], headers)
    return json_response(await reply.whole(settled.answer), headers=headers)


def _id_headers(id: str) -> dict[str, str]:
    return {"X-Request-Id": id, "Request-Id": id}  # OpenAI's clients read the first, and Anthropic's the second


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
    stream, first = Stream(reply, with_usage, last_event), reply.first_events(last_event)

    async def pump() -> None:
        try:
            with wire.outbox() as outbox:
                if first:
                    await wire.write(first)
                while not stream.over:
                    await _next_events(gateway, follower, stream, outbox)
                    follower.end_turn()
                    await wire.flush(outbox)
        except Exception as error:
            follower.end_turn()
            if not isinstance(error, EXPECTED):
                log.error("the stream of request %s failed with %s", request.id, type(error).__name__)
                log.debug("the cause of that failure", exc_info=True)
            if not (reconnects and isinstance(error, Stopping)):
                await wire.write(reply.error_event(as_api_error(error)))

    await wire.stream(pump, _id_headers(request.id), gateway.settings.keep_alive_seconds, lambda: follower.warning)


async def _next_events(gateway: Gateway, follower: Follower, stream: Stream, outbox: Outbox) -> None:
    """Wait for news, and put all its events in the outbox, so that none of it stays in memory for a slow client."""
    pending = bytearray()
    try:
        for news in await follower.news():
            for event in stream.events(news):
                pending += event
                if len(pending) >= PIECE:
                    outbox.add(await _resumable(gateway, stream, bytes(pending)))
                    await asyncio.sleep(0)  # a long replay must not hold up other streams
                    pending.clear()
            if stream.over:
                break
    except Gap:
        follower.resync()
    if pending:
        outbox.add(await _resumable(gateway, stream, bytes(pending)))


async def _resumable(gateway: Gateway, stream: Stream, events: bytes) -> bytes:
    """Let any gateway resume from these events: store the trail that their short ids refer to, or use long ids."""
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
