"""A gateway's parts, and its life as a member of the deployment."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from headrace.broker import Broker, Unavailable, persist
from headrace.broker.archive import STORE_ID
from headrace.broker.connection import TIMEOUT
from headrace.broker.records import Bounds, Submission
from headrace.broker.redis_client import CONNECTIONS
from headrace.event_loop import PriorityGate, Quota
from headrace.files import FileStore, StoreError
from headrace.messages import PRIORITIES, Member
from headrace.messages.batches import content_of
from headrace.messages.webhooks import Callback
from headrace.requests.errors import RETRY_SOON, ApiError
from headrace.requests.jobs import prepare
from headrace.requests.media import MediaStore
from headrace.requests.models import Models
from headrace.requests.request import AnyRequest
from headrace.service import Heartbeat, check_redis, default_name, new_id, together
from headrace.settings.gateway import GatewaySettings
from headrace_gateway.access import Access
from headrace_gateway.no_worker import NoWorkerMonitor
from headrace_gateway.observed import accepted
from headrace_gateway.recent import Paces, Window
from headrace_gateway.relay import Relay
from headrace_gateway.webhooks import checked_webhook

_STORE_ID_SECONDS = 2
_BODIES = 4  # of the largest size, that one tenant may have in memory


class Gateway:
    """Holds what the routes share, and runs the loops behind them: the heartbeat, the relay and the aborts."""

    def __init__(self, settings: GatewaySettings, broker: Broker) -> None:
        self.id = new_id()
        self.settings = settings
        self.broker = broker
        self.access = Access(settings)
        self.models = Models(broker, settings.model)
        self.files = FileStore(settings)
        broker.archive.read_file = self._read_pack
        self.media = MediaStore(broker.batch_store, self.files)
        self.relay = Relay(broker, self.id, settings.keep_alive_seconds)
        self.no_worker = NoWorkerMonitor(broker, self.relay, settings.no_worker_seconds)
        self.recent = Window()
        self.paces = Paces()
        self.heartbeat = Heartbeat(broker, self._describe)
        self.bodies = Quota(_BODIES * settings.max_body_bytes)
        self.unread = Quota(settings.max_unread_bytes)
        self._submitting = Quota(CONNECTIONS)  # so that no heartbeat, and no other tenant, waits behind a whole burst
        self._gate = PriorityGate(CONNECTIONS)  # requests that pass it together share one fsync in Redis
        self._store_id = ""
        self._name = default_name()
        self._bounds = Bounds(settings.queue_max_jobs, settings.queue_max_bytes)
        self._abandoned: asyncio.Queue[str] = asyncio.Queue()

    async def run(self) -> None:
        await check_redis(self.broker)
        await together(
            self._keep_beating(),
            self._keep_aborting(),
            self._keep_store_id(),
            self.relay.run(self.models.changed),
            self.models.keep_warm(),
        )

    async def prepare(self, request: AnyRequest, tenant: str) -> Submission:
        """Make a request's jobs. Requests take turns, or none of a burst would reach Redis until all were tokenized."""
        webhook = checked_webhook(request.shape.webhook_url, request.webhook_secret, self.settings)
        await self._gate.enter(PRIORITIES.index(request.priority))
        submission = await prepare(request, tenant, self.settings, self.models, self.media)
        if webhook is None:
            return submission
        uid, id, metadata = submission.request.uid, submission.request.id, request.shape.metadata
        callback = Callback(
            webhook=webhook, event_id=f"evt_{uid}", tenant=tenant, kind="request", id=id, metadata=metadata
        )
        return replace(submission, callback=callback)

    async def submit(self, submission: Submission, named: bool) -> str:
        """Enqueue a prepared request, and return the uid that its id now names."""
        if len(submission.jobs) > self._bounds.jobs:
            message = f"the request makes {len(submission.jobs)} jobs, and the whole queue holds {self._bounds.jobs}"
            raise ApiError(413, f"{message}; send its prompts in several requests", code="body_too_large")
        if not self.heartbeat.connected:  # a refusal that is certain leaves nothing to clean up
            await self.broker.client.command(lambda redis: redis.ping())
        try:
            async with self._submitting.holding():
                uid = await self.broker.submit(submission, self._bounds)
        except (Unavailable, asyncio.CancelledError):
            if not named:
                # It may be stored, or still be on its way there, and its client will never ask for it.
                self.abandon(submission.request.uid)
                asyncio.get_running_loop().call_later(2 * TIMEOUT, self.abandon, submission.request.uid)
            raise
        if uid == submission.request.uid:
            accepted(submission)
        return uid

    def abandon(self, uid: str) -> None:
        """Abort a request that nobody waits for any more, as soon as Redis allows."""
        self._abandoned.put_nowait(uid)

    async def _keep_aborting(self) -> None:
        while True:
            await persist(partial(self.broker.abort, await self._abandoned.get()))

    async def _keep_beating(self) -> None:
        async for beat_reply in self.heartbeat.beats():
            with suppress(Unavailable):
                await self.no_worker.review(beat_reply.backlog)

    def _describe(self) -> Member:
        figures = {"clients": self.relay.clients}
        return Member(id=self.id, service="gateway", name=self._name, figures=figures, store=self._store_id)

    async def _keep_store_id(self) -> None:
        """Keep reading the file store's id, for the heartbeat to report.

        Aggregators move requests only to a store that every gateway says it can read.
        """
        while True:
            try:
                self._store_id = (await self.files.read(STORE_ID)).hex()
            except StoreError:
                self._store_id = ""
            await asyncio.sleep(_STORE_ID_SECONDS)

    async def _read_pack(self, id: str, start: int, end: int) -> bytes:
        try:
            return await self.files.read(content_of(id), start, end)
        except StoreError as error:
            message = f"this request has finished and was moved out of Redis, but {error}"
            raise ApiError(503, message, code="file_store_failed", headers=RETRY_SOON) from error
