"""Brings what happens to requests to the clients that wait for them, over one subscription."""

import asyncio
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from headrace.broker import Broker, Unavailable, persist
from headrace.broker.records import CardChanged, Missed, Settled, State, Watch, Wrote
from headrace.event_loop import Quota, current_tenant
from headrace.messages import Outline
from headrace.requests.errors import RETRY_SOON, ApiError

News = State | Wrote | Settled

BACKLOG = 128  # messages from Redis that are kept for a client that is not reading; beyond it, it reads the state again
_TURNS = 4  # half of the connections to Redis
_CHECKS_A_SECOND = 100  # of quiet requests, however many there are


class Stopping(ApiError):
    def __init__(self) -> None:
        message = "this gateway is stopping; a named request goes on, and an unnamed one has to be sent again"
        super().__init__(503, message, code="gateway_stopping", headers=RETRY_SOON)


class Relay:
    """Hands each notice from Redis to the followers of its request."""

    def __init__(self, broker: Broker, member: str, quiet_seconds: float) -> None:
        self.quiet_seconds = quiet_seconds
        self.stopping = False
        self.followers: dict[str, set[Follower]] = {}
        # Limits how many of a tenant's clients at once read and encode a state, which may hold a long answer.
        self.turns = Quota(_TURNS)
        self._broker = broker
        self._member = member
        self._outage = asyncio.Lock()
        self._messages = 0

    @property
    def clients(self) -> int:
        return sum(map(len, self.followers.values()))

    def pause(self) -> float:
        """Choose the seconds until a follower next checks for silence. Jitter spreads out the checks of a burst."""
        return max(self.quiet_seconds, len(self.followers) / _CHECKS_A_SECOND) * random.uniform(0.75, 1.25)

    async def run(self, cards_changed: Callable[[], None]) -> None:
        async for notices in self._broker.notices(self._member, "cards"):
            self._messages += 1
            for notice in notices:
                if isinstance(notice, Wrote | Settled):
                    for follower in self.followers.get(notice.uid, ()):
                        follower.hear(notice, self._messages)
                elif isinstance(notice, CardChanged | Missed):
                    cards_changed()
                    if isinstance(notice, Missed):
                        self._resync_all()

    def stop(self) -> None:
        self.stopping = True
        self._resync_all()

    @contextmanager
    def follow(self, uid: str, watch: Watch, outlines: Sequence[Outline] = ()) -> Iterator["Follower"]:
        """Follow a request for the length of a `with`.

        Enter it before the call that makes Redis notify this gateway, since a notice can overtake that call's reply.
        """
        follower = Follower(self, uid, watch, outlines)
        self.followers.setdefault(uid, set()).add(follower)
        try:
            yield follower
        finally:
            follower.close()
            self.followers[uid].remove(follower)
            if not self.followers[uid]:
                del self.followers[uid]

    async def state(self, uid: str, watch: Watch, follower: "Follower") -> State:
        """Read a request's state in one of the tenant's turns. The follower keeps that turn, but not in an outage."""

        async def attempt() -> State | None:
            try:
                await follower.take_turn()
                if self.stopping:
                    raise Stopping
                return await self._broker.watch(uid, self._member, watch)
            except BaseException:
                follower.end_turn()
                raise

        try:
            state = await attempt()
        except Unavailable:
            async with self._outage:  # one client tries for all
                state = await persist(attempt)
        if state is None:
            raise ApiError(503, "Redis no longer has this request; send it again", code="request_lost")
        return state

    def _resync_all(self) -> None:
        for followers in self.followers.values():
            for follower in followers:
                follower.resync()


class Follower:
    """One client's view of one request. Notices are only a short cut: the state in Redis has all that they have."""

    def __init__(self, relay: Relay, uid: str, watch: Watch, outlines: Sequence[Outline]) -> None:
        self.over = False  # Redis has said that the request settled
        self.warning: str | None = None  # why it is not moving
        self.outlines = outlines  # the request's; none where the client asked for nothing but to wait
        self._owed = False  # its stream has begun, so the client is owed the rest
        self._dismissal: ApiError | None = None
        self._relay = relay
        self._uid = uid
        self._watch: Watch = watch
        self._news: list[News] = []
        self._messages: set[int] = set()  # that the news came in
        self._stale = relay.stopping
        self._heard = False
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(relay.pause(), self._check)
        self._tenant, self._has_turn = current_tenant(), False

    def hear(self, notice: Wrote | Settled, message: int) -> None:
        """Keep a notice. One message can have any number for a request, so only messages count as falling behind."""
        self._heard = True
        self.over = self.over or isinstance(notice, Settled)
        if self._stale or (self._watch == "waiting" and isinstance(notice, Wrote)):
            return
        self._messages.add(message)
        if len(self._messages) <= BACKLOG:
            self._news.append(notice)
            self._wake()
        else:
            self.resync()

    def resync(self) -> None:
        """Drop the notices that are kept, and have the next `news` read the whole state from Redis."""
        self._news, self._messages = [], set()
        self._stale = True
        self._wake()

    def dismiss(self, error: ApiError) -> None:
        """End the wait, unless the client has had a part of its answer, and so is owed the rest."""
        self._dismissal = error
        self._wake()

    def close(self) -> None:
        self._timer.cancel()
        self.end_turn()

    async def take_turn(self) -> None:
        await self._relay.turns.acquire(self._tenant)
        self._has_turn = True

    def end_turn(self) -> None:
        """Let another of the tenant's clients read a state. Call it before anything that waits for this client."""
        if self._has_turn:
            self._has_turn = False
            self._relay.turns.release(self._tenant)

    async def news(self) -> list[News]:
        """Wait for news of the request, and return all since the last call. It may repeat part of an earlier state."""
        self.end_turn()
        while not (self._news or self._stale):
            if self._dismissal and not self._owed:
                raise self._dismissal
            self._waiter = self._loop.create_future()
            await self._waiter
        if self._stale:
            self._stale = False
            news: list[News] = [await self._relay.state(self._uid, self._watch, self)]
        else:
            news, self._news, self._messages = self._news, [], set()
        self._owed = self._owed or (self._watch == "reading" and any(map(_shows, news)))
        return news

    async def settled(self) -> Settled:
        """Wait until the request has settled, and return that with its answer."""
        while not (settled := self._settled_in(await self.news())):
            pass
        return settled

    def _settled_in(self, news: list[News]) -> Settled | None:
        for item in news:
            if not isinstance(item, Wrote) and item.answer:
                return Settled(self._uid, item.status, item.answer)
            if isinstance(item, Settled):
                self.resync()
        return None

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _check(self) -> None:
        """Read the state again after a silence.

        A failover can lose the record of who is watching, and then no notice ever comes.
        """
        if not self._heard:
            self.resync()
        self._heard = False
        self._timer = self._loop.call_later(self._relay.pause(), self._check)


def _shows(news: News) -> bool:
    """Whether this news gives a streaming client something to read."""
    if not isinstance(news, State):
        return True
    return bool(news.results) or any(it.visible or it.aside for its in news.journals.values() for it in its)
