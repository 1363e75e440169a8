"""The operations on the queue. Each is one round trip, atomic, and safe to repeat after `Unavailable`."""

import logging
import secrets
from collections.abc import AsyncGenerator, Callable, Collection, Container, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal, get_args
from urllib.parse import quote

from headrace.broker import replies
from headrace.broker.affinity import prefix_names
from headrace.broker.archive import Archive
from headrace.broker.arguments import commands_of, count_arguments, failure_arguments, kind_of, write_arguments
from headrace.broker.batch_store import BatchStore
from headrace.broker.callbacks import Callbacks
from headrace.broker.control import Control
from headrace.broker.custom import CustomStore
from headrace.broker.readings import Readings
from headrace.broker.records import (
    Bounds,
    Conflict,
    Event,
    HeartbeatReply,
    Lease,
    LeaseTransfer,
    Listed,
    Missed,
    Notice,
    State,
    Submission,
    Survey,
    Verdict,
    Watch,
    Write,
)
from headrace.broker.redis_client import Argument, Full, RedisClient, TooLarge, Unavailable
from headrace.lanes import Lane, Waiting, lane_named
from headrace.messages import (
    Card,
    Damaged,
    Entry,
    Job,
    Member,
    Move,
    Order,
    Request,
    Result,
    Status,
    UnknownFormat,
    Vocabulary,
    decode,
    encode,
)
from headrace.observability.metrics.counts import Addition
from headrace.settings.common import MAX_ANSWER_BYTES, AnswerSettings, CommonSettings

log = logging.getLogger(__name__)

_VERDICTS = list(Verdict)


class Broker:
    """A service's way to Redis.

    Its own methods are the queue's; its attributes hold the operations on everything else.
    """

    def __init__(self, settings: CommonSettings) -> None:
        self.client = RedisClient(settings.redis_url, f"headrace:{{{settings.namespace}}}:", settings.redis_replicas)
        self.batch_store = BatchStore(self.client)
        self.archive = Archive(self.client)
        self.callbacks = Callbacks(self.client)
        self.control = Control(self.client)
        self.custom = CustomStore(self.client)
        self.readings = Readings(self.client)
        self.lease_seconds = settings.lease_seconds
        self._lease_ms = round(settings.lease_seconds * 1000)
        self._most_bytes = settings.max_answer_bytes if isinstance(settings, AnswerSettings) else MAX_ANSWER_BYTES
        self._too_large = (
            f"the request's answer is over the limit of {self._most_bytes:,} bytes (--max-answer-bytes);"
            " ask for fewer prompts, choices, tokens or logprobs"
        )

    async def close(self) -> None:
        await self.client.close()

    # For gateways.

    async def submit(self, submission: Submission, bounds: Bounds) -> str:
        """Enqueue a request's jobs and return its uid. If the same request is there already, return that one's uid."""
        request, (lane, job) = submission.request, submission.jobs[0]
        arguments: list[Argument] = [
            *(request.uid, request.tenant, request.id, submission.digest, encode(request)),
            encode(request.work) if request.work else "",
            *(submission.gateway, submission.watch or "", int(submission.abort_on_disconnect), self._lease_ms),
            max(1, round(submission.deadline_seconds * 1000)) if submission.deadline_seconds else 0,
            *(bounds.jobs, bounds.bytes, submission.input),
            " ".join(prefix_names(lane.name, job.tokens)) if len(submission.jobs) == 1 else "",  # a list is no turn
            *((it.receiver, encode(it), bounds.callback_bytes) if (it := submission.callback) else ("", "", 0)),
        ]
        for lane, job in submission.jobs:
            arguments += (lane.name, encode(job), job.places)
        try:
            verdict, *details = await self.client.run("submit", *arguments, confirm=True)
        except Full:
            known = await self.find(request.tenant, request.id, submission.digest)
            if known is None:
                raise
            return known.request.uid
        if verdict == b"moved":
            if known := await self.find(request.tenant, request.id, submission.digest):
                return known.request.uid
            return await self.submit(submission, bounds)  # it has been deleted since
        if verdict == b"conflict":
            raise Conflict(request.id)
        if verdict == b"owing":
            raise Full(f"this webhook's host has yet to take {details[0]} callbacks, which is all that may wait for it")
        if verdict == b"full":
            unit, held, wanted = details[0].decode(), details[1], details[2]
            raise Full(f"the queue holds {held} of at most {getattr(bounds, unit)} {unit}, and this adds {wanted}")
        return str(details[0].decode())

    async def find(self, tenant: str, id: str, digest: str | None = None) -> State | None:
        """Read the state of the request with this id. Given a digest, raise Conflict unless it is that request's."""
        reply = await self.client.run("find", tenant, id, confirm=True)
        if not reply:
            return None
        uid, its_digest, state = reply
        fields = {} if state else await self.archive.fields(uid.decode())
        if (state or fields) and digest not in (None, fields.get(b"digest", its_digest).decode()):
            raise Conflict(id)
        return replies.state(state) or replies.moved(fields)

    async def watch(self, uid: str, gateway: str, watch: Watch) -> State | None:
        """Read a request's state, and have Redis send this gateway a notice of every later change."""
        state = replies.state(await self.client.run("watch", uid, gateway, watch, confirm=True))
        return state or replies.moved(await self.archive.fields(uid))

    async def keep_trail(self, uid: str, name: str, trail: bytes) -> bool:
        """Store what a stream's short event ids stand for, until the request goes. False if there is no room."""
        return bool(await self.client.run("keep_trail", uid, name, trail, confirm=True))

    async def trail(self, uid: str, name: str) -> bytes | None:
        return (await self._fields(uid, f"trail:{name}"))[0]

    async def stored_input(self, uid: str) -> bytes | None:
        return (await self._fields(uid, "input"))[0]

    async def _fields(self, uid: str, *names: str) -> list[bytes | None]:
        """Read these fields of a request, from Redis or else from the file store."""
        key = f"{self.client.prefix}request:{uid}"
        here, *values = await self.client.command(lambda redis: redis.hmget(key, ["format", *names]))
        if here:
            return list(values)
        fields = await self.archive.fields(uid)
        return [fields.get(name.encode()) for name in names]

    async def abort(self, uid: str) -> bool:
        """End a request and all its jobs. False if there was nothing left to abort."""
        return bool(await self.client.run("abort", uid, confirm=True))

    async def requests(
        self, tenants: Iterable[str], status: Status | None, limit: int, after: str = ""
    ) -> list[Listed]:
        """List these tenants' requests, newest first, in one round trip however many tenants there are."""
        lists = (f"list:{tenant}:{each}" for tenant in tenants for each in ([status] if status else get_args(Status)))
        return [replies.listed(row) for row in await self.client.run("newest", "request", after, limit, *lists)]

    async def timeline(self, uid: str) -> list[Event]:
        """List a request's events, oldest first. There are none for a request that is gone, or for a batch's row."""
        return replies.timeline(*await self._fields(uid, "listed", "timeline"))

    async def cards(self) -> dict[str, Card]:
        payloads = await self.client.command(lambda redis: redis.hvals(self.client.prefix + "cards"))
        return {card.model: card for card in replies.readable(payloads, Card)}

    async def served_models(self, within_seconds: float) -> set[str]:
        """Name the models that have a worker, or lately had one. Time in which no service runs does not count."""
        lately = await self.client.run("served", int(within_seconds * 1000))
        return {model.decode() for model in lately} | {it.model for it in await self.members() if it.model}

    async def vocabulary(self, digest: str) -> Vocabulary | None:
        payload = await self.client.command(lambda redis: redis.hget(self.client.prefix + "vocabularies", digest))
        return decode(payload, Vocabulary) if payload else None

    async def survey(self, dead_letters: int = 20) -> Survey:
        return replies.survey(await self.client.run("survey", dead_letters))

    # For workers.

    async def publish_card(self, card: Card, vocabulary: Vocabulary) -> None:
        await self.client.run("publish_card", card.model, encode(card), card.tokenizer, encode(vocabulary))

    async def take(
        self,
        worker: str,
        plan: Iterable[tuple[Lane, int]],
        out_of_turn: Container[Lane] = (),
        patience_ms: float = 0,
        starved: bool = False,
    ) -> tuple[list[Lease], dict[Lane, Waiting]]:
        """Lease jobs for so many places from each lane. Also returns the backlog that is left.

        A job that prefers another worker is left for it: for `patience_ms` if this one is `starved`, and else longer.
        """
        token = secrets.token_hex(8)
        wanted: list[Argument] = []
        for lane, jobs in plan:
            wanted += (lane.name, jobs, int(lane not in out_of_turn)) if jobs > 0 else ()
        head = (worker, token, self._lease_ms, "now", round(patience_ms), int(starved))
        backlog, taken = await self.client.run("take", *head, *wanted)
        return await self._leases(worker, token, taken), replies.backlog(backlog)

    async def take_on_arrival(self, worker: str, lane: Lane, wait_seconds: float) -> list[Lease]:
        """Lease the lane's next new job as it is submitted, unless the worker holds another by then."""
        token = secrets.token_hex(8)
        arguments = (worker, token, self._lease_ms, "idle", 0, 0, lane.name, 1, 1)
        _, taken = await self.client.run_on_arrival(f"lane:{lane.name}", "$", wait_seconds, "take", *arguments)
        return await self._leases(worker, token, taken)

    async def take_over(self, worker: str, transfer: LeaseTransfer, kind: Move) -> list[Lease]:
        """Accept the lease that another worker offers. The list is empty if the job has ended or gone on since."""
        token = secrets.token_hex(8)
        offer = (transfer.holder, transfer.ref, transfer.token, transfer.length)
        return await self._leases(
            worker, token, await self.client.run("hand_over", worker, token, self._lease_ms, kind, *offer)
        )

    async def _leases(self, worker: str, token: str, taken: list[Any]) -> list[Lease]:
        leases = []
        for ref, name, alone, job, journal, age, fresh, streamed in taken:
            lane = lane_named(name.decode())
            assert lane is not None
            try:
                entries = [decode(entry, Entry) for entry in journal]
                history = (entries, bool(alone), age / 1000, bool(fresh), bool(streamed))
                leases.append(Lease(ref.decode(), token, lane, decode(job, Job), *history))
            except Damaged as error:
                lease = Lease(ref.decode(), token, lane, Job(first_choice=0), [], False)
                await self.write(worker, [Write(lease, 0, [], str(error))])
            except UnknownFormat as error:
                # The next heartbeat finds a lease that nobody runs, and hands it back.
                log.warning("job %s is left for another worker: %s", ref.decode(), error)
        return leases

    async def write(self, worker: str, writes: Sequence[Write]) -> list[Verdict]:
        """Append to these jobs' journals, and end those that have an end.

        A write that takes its request's answer over the bound, or that Redis will never take, fails that request.
        """
        head, verdicts = (worker, self._most_bytes, self._too_large), []
        each = (write_arguments(write, self._most_bytes, self._too_large) for write in writes)
        for indexes, arguments in commands_of(each):
            try:
                verdicts += await self.client.run("write", *head, *arguments)
            except TooLarge as error:
                failure = failure_arguments(writes[indexes[0]], f"the answer cannot be stored: {error}")
                verdicts += await self.client.run("write", *head, *failure)
        return [_VERDICTS[verdict] for verdict in verdicts]

    async def hand_back(self, worker: str, leases: Mapping[str, str]) -> None:
        await self.client.run("hand_back", worker, *(part for lease in leases.items() for part in lease))

    # For aggregators.

    async def finished(
        self,
        after: str,
        wait_seconds: float,
        retention_seconds: float | None = None,
        settled: Callable[[Request], None] = lambda _: None,
    ) -> tuple[str, dict[str, str]]:
        """Wait for entries of the results stream behind `after`. Returns where to go on from, and each entry's uid.

        Given a retention, it settles on the spot, and leaves out, each request whose one result is its answer.
        `settled` is told of those, unless they are a batch's rows.
        """
        retention = "" if retention_seconds is None else round(retention_seconds * 1000)
        last, ours, lone = await self.client.run_on_arrival(
            "results", after, wait_seconds, "finished", after, retention, self._most_bytes, self._too_large
        )
        for request in replies.readable(lone, Request):
            settled(request)
        return last.decode(), replies.pairs(ours)

    async def collect(self, uids: Iterable[str]) -> dict[str, State | None]:
        """Read each request with its jobs' results.

        One that is gone maps to None; one of another format is left out.
        """
        uids, states = list(uids), {}
        for uid, reply in zip(uids, await self.client.run("collect", *uids), strict=True):
            try:
                states[uid] = replies.state(reply)
            except Damaged as error:
                states[uid] = replies.ruined(uid, error)
            except UnknownFormat:
                continue
        return states

    async def settle(
        self, answers: Sequence[tuple[str, str, tuple[Status, Result] | None]], retention_seconds: float
    ) -> tuple[int, dict[str, str]]:
        """Store final answers, each given as its results entry, its uid, and its answer or None if it needs none.

        Returns how many it was first to settle, and by uid why an answer is too large to be stored.
        """
        each: list[list[Argument]] = []
        settled, refused = 0, {}
        for entry, uid, answer in answers:
            status, data = (answer[0], encode(answer[1])) if answer else ("", b"")
            # An answer that only gives reasons has to be stored, however low the bound is.
            if answer and len(data) > self._most_bytes and any(it.text or not it.error for it in answer[1].choices):
                refused[uid] = self._too_large
            else:
                each.append([entry, uid, status, data])
        for indexes, arguments in commands_of(each):
            try:
                settled += await self.client.run("settle", round(retention_seconds * 1000), *arguments)
            except TooLarge as error:
                refused[str(each[indexes[0]][1])] = f"the answer cannot be stored: {error}"
        return settled, refused

    async def sweep(self, limit: int, retention_seconds: float | None = None) -> int:
        """End overdue requests, and delete those past their own retention or this one. Returns how many it handled."""
        retention = "" if retention_seconds is None else round(retention_seconds * 1000)
        return int(await self.client.run("archive/sweep", limit, retention))

    # For all.

    async def beat(self, member: Member, counted: Addition | None = None) -> HeartbeatReply:
        """Renew a member's lease and add its counts. The reply has the leases that it holds, and the backlog."""
        about = (member.id, encode(member), self._lease_ms, quote(member.name, errors="replace"), kind_of(member))
        reply = await self.client.run("beat", *about, member.model, *count_arguments(counted))
        held, backlog, order, drain, workers = reply
        tokens = {ref: lease.partition(" ")[0] for ref, lease in replies.pairs(held).items()}
        orders = replies.readable(order.splitlines(), Order)
        draining, ids = drain == b"1" if drain else None, tuple(worker.decode() for worker in workers)
        return HeartbeatReply(tokens, replies.backlog(backlog), next(orders, None), draining, ids)

    async def listening(self, members: Collection[str]) -> set[str]:
        """Tell which of these members are subscribed to their notices."""
        channels = [f"{self.client.prefix}inbox:{member}" for member in members]
        counts = await self.client.command(lambda redis: redis.pubsub_numsub(*channels))
        return {member for member, (_, count) in zip(members, counts, strict=True) if count}

    async def end_leases(self, members: Iterable[str]) -> None:
        """Have the next heartbeat, from any service, treat these as dead."""
        await self.client.run("end_leases", *members)

    async def leave(self, member: str, counted: Addition | None = None) -> None:
        await self.client.run("leave", member, *count_arguments(counted))

    async def members(self) -> list[Member]:
        payloads = await self.client.command(lambda redis: redis.hvals(self.client.prefix + "about"))
        return list(replies.readable(payloads, Member))

    async def notices(self, member: str, topic: Literal["wake", "cards"]) -> AsyncGenerator[list[Notice], None]:
        """Yield the notices sent to this member or the topic, one script's at a time. It goes on through outages."""
        async with aclosing(self.client.listen([topic, f"inbox:{member}"])) as messages:
            async for message in messages:
                if message is not None and topic == "cards" and self.client.replicas:
                    try:
                        await self.client.run("collect", confirm=True)  # clients hear only what a failover would keep
                    except Unavailable:
                        message = None
                yield [Missed()] if message is None else list(replies.notices(message))
