"""The sender's side of a move. The job runs on while its finished pages are copied, and stops only for the last."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING

from headrace.broker.records import LeaseTransfer
from headrace.messages import Move
from headrace_worker.engine.interface import Label, MoveError
from headrace_worker.journal import Journal
from headrace_worker.migration.wire import Channel, Cut, Offer, Pages, Reply

if TYPE_CHECKING:  # a graph worker is installed without numpy
    from headrace_worker.engine.paged.connector import Departure, PageBatch

_FRAME_BYTES = 1 << 20
_SPARE = 2  # pages for each sequence: one that fills meanwhile, and the partial one
_ROUNDS = 8  # a copy that has not caught up by then never will
_LAYER_POLL_SECONDS = 0.005


class Declined(MoveError):
    """The receiver is well, and does not take the job now."""


class Sender:
    def __init__(self, channel: Channel, departure: "Departure", journal: Journal, holder: str, kind: Move) -> None:
        self._channel, self._departure, self._journal = channel, departure, journal
        self._holder, self._kind = holder, kind
        self._spare = 0  # pages that the receiver has reserved and that are not yet spoken for

    async def run(self, batch: "PageBatch") -> None:
        """Copy the job's pages in rounds, and then hand its lease over. Returns once the receiver has the lease."""
        departure, rounds = self._departure, 0
        while not batch.final:
            pages = await self._offer(batch)  # its reply also shows that the receiver has taken in all before
            rounds += 1
            caught_up = len(pages) + batch.ahead <= batch.sequences or (rounds >= _ROUNDS and not batch.ahead)
            departure.stopping |= self._kind == "handover"  # at its first token, since its pages leave as they fill
            await (self._send_by_layer(pages, batch) if batch.layers_stored else self._send(pages))
            departure.stopping |= caught_up
            batch = await self._next(batch)

        self._journal.flush()  # it is written while the last pages travel
        await self._send(batch.pages if len(batch.pages) <= self._spare else await self._offer(batch))
        async with asyncio.timeout(self._channel.seconds):
            length = await self._journal.flushed()
        lease = self._journal.lease
        await self._ask(Cut(LeaseTransfer(self._holder, lease.ref, lease.token, length), self._kind))

    async def _next(self, last: "PageBatch") -> "PageBatch":
        """Merge the batches that have come since `last`.

        With none, return an empty batch: at once if the copy has caught up, or else after a wait, as a sign of life.
        """
        queue, batch = self._departure.batches, last._replace(pages={}, layers_stored=None)
        if queue.empty() and (self._departure.stopping or last.ahead):
            try:
                async with asyncio.timeout(self._channel.seconds / 3):
                    batch = await queue.get()
            except TimeoutError:
                return batch
        while not queue.empty():
            newer = queue.get_nowait()
            batch = newer._replace(pages=batch.pages | newer.pages)
        return batch

    async def _offer(self, batch: "PageBatch") -> dict[Label, int]:
        """Offer a batch's pages, and return those that the receiver lacks."""
        spare = batch.ahead + _SPARE * batch.sequences
        reply = await self._ask(Offer(list(batch.pages), spare))
        self._spare = spare
        return {label: page for (label, page), lacks in zip(batch.pages.items(), reply.lacking, strict=True) if lacks}

    async def _send(self, pages: dict[Label, int], layers: range | None = None) -> None:
        runner, labels = self._departure.connector.runner, list(pages)
        layers = layers or range(runner.layers)
        at_once = max(1, _FRAME_BYTES * runner.layers // (runner.page_bytes * len(layers)))
        for start in range(0, len(labels), at_once):
            part = labels[start : start + at_once]
            read = partial(self._departure.read, [pages[label] for label in part], layers)
            await self._channel.send(Pages(part, (layers.start, layers.stop)), read)

    async def _send_by_layer(self, pages: dict[Label, int], batch: "PageBatch") -> None:
        """Send pages layer by layer, as the step in flight writes them."""
        assert batch.layers_stored
        sent, layers = 0, self._departure.connector.runner.layers
        while pages and sent < layers:
            # Whatever is reported next comes after that step.
            stored = batch.layers_stored() if self._departure.batches.empty() else layers
            if stored > sent:
                await self._send(pages, range(sent, stored))
                sent = stored
            else:
                await asyncio.sleep(_LAYER_POLL_SECONDS)

    async def _ask(self, question: Offer | Cut) -> Reply:
        await self._channel.send(question)
        reply = await self._channel.expect(Reply)
        if reply.refusal:
            raise Declined(reply.refusal)
        return reply
