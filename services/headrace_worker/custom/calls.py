"""Answers a custom task's model call by making it a request on the queue, as a gateway would.

So a call can go to any model, is batched with all other work, and has a journal of its own. It goes on while the task's
worker is down, and whoever takes the task over finds it by its uid.
"""

import asyncio
import dataclasses
import logging
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from headrace.broker import Broker, TooLarge, persist
from headrace.broker.custom import call_uid
from headrace.broker.records import Lease, Settled, State, Submission, Watch, Wrote
from headrace.call_record import CallRecord
from headrace.event_loop import SMALL_JSON, computed, work_for
from headrace.files import FileStore
from headrace.messages import Entry, Request, Result, encode
from headrace.protocols.openai.bodies import AnyBody, ChatBody, CompletionBody, EmbeddingBody, RerankBody
from headrace.protocols.openai.reply import CompletionReply, failure
from headrace.protocols.openai.requests import parse
from headrace.registry import TASKS
from headrace.requests.errors import ApiError, invalid
from headrace.requests.events import ChoiceReader, End, Text
from headrace.requests.jobs import prepare
from headrace.requests.media import MediaStore
from headrace.requests.models import Models
from headrace.requests.request import Json, shape_of
from headrace.requests.tasks import derived_seed
from headrace.settings.common import StoreSettings
from headrace.settings.gateway import GatewaySettings

log = logging.getLogger(__name__)

_BODIES: dict[str, type[AnyBody]] = {
    "completion": CompletionBody,
    "chat": ChatBody,
    "embedding": EmbeddingBody,
    "rerank": RerankBody,
}
_QUIET_SECONDS = 30  # after so long a call's state is read again, since a failover can lose who waits for it
_LOADING_SECONDS = 1

Notices = asyncio.Queue[Wrote | Settled | None]  # None: read the state again
Said = Callable[[str], None]  # is given a streamed reply's text, piece by piece from its start


class ModelCalls:
    def __init__(self, broker: Broker, member: str, store: StoreSettings) -> None:
        self._broker, self._member = broker, member
        self._models: dict[str | None, Models] = {}  # by the default model of the gateway that accepted the job
        self._media = MediaStore(broker.batch_store, FileStore(store))
        self._notices: dict[str, Notices] = {}  # by uid

    def hear(self, notice: Wrote | Settled) -> None:
        if notice.uid in self._notices:
            self._notices[notice.uid].put_nowait(notice)

    def read_again(self) -> None:
        """Notices may have been lost."""
        for notices in self._notices.values():
            notices.put_nowait(None)

    async def answer(self, lease: Lease, call: CallRecord, body: str, said: Said | None) -> tuple[CallRecord, Result]:
        """Return the call with its reply or its error, and the answer that this came from."""
        work_for(lease.lane.tenant, len(body))
        settings = GatewaySettings.model_construct(**lease.job.options["settings"])
        models = self._models.setdefault(settings.model, Models(self._broker, settings.model))
        uid, answer = call_uid(lease.ref, call), Result([])

        async def submit() -> None:
            submission = await self._prepare(lease, call, body, settings, models, uid)
            if not await self._broker.custom.submit_call(self._member, lease, submission):
                await asyncio.Future()  # the lease has gone, and the next heartbeat cancels the job

        try:
            with self._listening(uid) as notices:
                while (state := await self._state(uid, "reading" if said else "waiting")) is None:
                    await persist(submit)
                request, settled = state.request, await self._follow(state, notices, said, submit)
            answer = settled.answer or answer
            if settled.status != "completed":
                raise failure(answer) if settled.status == "failed" else ApiError(409, f"it has {settled.status}")
            reply = await persist(partial(_reply, request, answer, models))
        except (ApiError, TooLarge) as error:
            return dataclasses.replace(call, error=f"context.{call.name} failed: {error}"), answer
        return dataclasses.replace(call, value=reply), answer

    async def _prepare(
        self, lease: Lease, call: CallRecord, body: str, settings: GatewaySettings, models: Models, uid: str
    ) -> Submission:
        job, fields = lease.job, msgspec.json.decode(body, type=Json)
        if str(fields.get("task") or "chat") not in TASKS:  # jobs that wait for their own kind could fill every place
            raise invalid("task", f"a call can name only a built-in task; to use {fields['task']}, call its function")
        if fields.get("webhook_url") is not None:
            raise invalid("webhook_url", "a call cannot have a webhook_url; give it to the task's own request")
        if call.kind in ("chat", "completion"):
            seed = derived_seed(job.sampling.seed, int.from_bytes(call.path.encode()))
            fields = {"seed": seed} | job.options["defaults"] | fields
        while True:
            parsed = await computed(lambda: parse(encode(fields), _BODIES[call.kind]), long=len(body) > SMALL_JSON)
            parsed.name, parsed.priority = job.request_id, lease.lane.priority
            try:
                submission = await prepare(parsed, lease.lane.tenant, settings, models, self._media, uid)
            except ApiError as error:
                if error.status != 503:  # otherwise its model is still loading, or the file store is down
                    raise
                log.debug("a call of job %s waits: %s", lease.ref, error)
                await asyncio.sleep(_LOADING_SECONDS)
            else:
                request = replace(submission.request, edge=submission.request.edge | {"call": call.path})
                return dataclasses.replace(submission, request=request)

    async def _follow(
        self, state: State, notices: Notices, said: Said | None, submit: Callable[[], Awaitable[None]]
    ) -> Settled:
        """Wait for a call's request to settle, and meanwhile pass on its text."""
        uid, text = state.request.uid, _StreamedText(state.request, said)
        news: State | Wrote | Settled | None = state
        while True:
            if isinstance(news, State | Settled) and news.answer:
                text.end(news.answer)
                return Settled(uid, news.status, news.answer)
            if isinstance(news, State):
                for entry in news.journals.get(0, ()):
                    text.add(entry)
            elif not (isinstance(news, Wrote) and news.record and text.add(news.record)):
                if (news := await self._state(uid, "reading" if said else "waiting")) is None:
                    await persist(submit)
                continue
            news = None
            with suppress(TimeoutError):
                news = await asyncio.wait_for(notices.get(), _QUIET_SECONDS * random.uniform(1, 2))

    async def _state(self, uid: str, watch: Watch) -> State | None:
        return await persist(partial(self._broker.watch, uid, self._member, watch))

    @contextmanager
    def _listening(self, uid: str) -> Iterator[Notices]:
        notices = self._notices[uid] = Notices()
        try:
            yield notices
        finally:
            if self._notices.get(uid) is notices:  # or else a later run of the job has taken its place
                del self._notices[uid]


class _StreamedText:
    """Passes on the text of a reply's first choice, without its reasoning and its tool calls."""

    def __init__(self, request: Request, said: Said | None) -> None:
        shape = shape_of(request)
        self._reader = ChoiceReader(shape.thinking, shape.calls, (), shape.forms)
        self._said, self._read = said, 0

    def add(self, record: Entry | Result) -> bool:
        """False if some text before this entry is missing."""
        if not (isinstance(record, Entry) and record.visible and record.choice == 0):
            return True
        if is_next := record.offset <= self._read:
            self._pass_on(record.text[self._read - record.offset :])
        return is_next

    def end(self, answer: Result) -> None:
        self._pass_on(answer.choices[0].text[self._read :], End(answer.choices[0].finish))

    def _pass_on(self, text: str, end: End | None = None) -> None:
        if self._said:
            self._read += len(text)
            self._said("".join(it.text for it in self._reader.read(text, end=end) if isinstance(it, Text)))


async def _reply(request: Request, answer: Result, models: Models) -> str:
    return (await (await CompletionReply.of(request, models)).whole(answer)).decode()
