"""Gives a client the answer to a request that it follows, whole or streamed."""

import asyncio
import logging

from headrace.protocols.openai.choices import Form
from headrace.protocols.openai.whole import encoded, failure
from headrace.requests.errors import EXPECTED, as_api_error
from headrace_gateway.answer.audio import audio_reply
from headrace_gateway.answer.stream import Gap, Stream, error_event
from headrace_gateway.relay import Follower, Stopping
from headrace_gateway.wire import Wire, Write, json_response

log = logging.getLogger(__name__)

_FLUSH = 1 << 16  # bytes; the most that is written before the client has to keep up


async def deliver_whole(wire: Wire, follower: Follower, form: Form) -> None:
    settled = await wire.wait(follower.settled())
    assert settled.answer
    headers = {"X-Request-Id": form.request.id}
    if settled.status == "failed":
        error = failure(settled.answer)
        await wire.reply(json_response(error.body(), error.status, error.headers | headers))
    elif form.shape.reply:
        await wire.reply(audio_reply(form.shape.reply, settled.status, settled.answer.choices[0], headers))
    else:
        await wire.reply(json_response(await encoded(form, settled.answer), headers=headers))


async def deliver_stream(
    wire: Wire, follower: Follower, stream: Stream, id: str, keep_alive_seconds: float, reconnects: bool = False
) -> None:
    """A client that `reconnects` is told nothing when this gateway stops: it goes on at another."""

    async def pump(write: Write) -> None:
        try:
            await _relay(follower, stream, write)
        except Exception as error:
            if not isinstance(error, EXPECTED):
                log.error("the stream of request %s failed with %s", id, type(error).__name__)
                log.debug("the cause of that failure", exc_info=True)
            if not (reconnects and isinstance(error, Stopping)):
                await write(error_event(as_api_error(error)))

    await wire.stream(pump, {"X-Request-Id": id}, keep_alive_seconds, lambda: follower.warning)


async def _relay(follower: Follower, stream: Stream, write: Write) -> None:
    while not stream.over:
        pending = b""
        try:
            for news in await follower.news():
                for event in stream.events(news):
                    pending += event
                    if len(pending) >= _FLUSH:
                        await write(pending)
                        await asyncio.sleep(0)  # a long replay must not hold up other streams
                        pending = b""
                if stream.over:
                    break
        except Gap:
            follower.resync()
        if pending:
            await write(pending)
