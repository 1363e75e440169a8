"""Tells clients when their prompts wait for a worker that is not there."""

import logging
import time
from collections.abc import Collection, Iterable, Sequence

from headrace.broker import Broker
from headrace.broker.readings import Wait
from headrace.lanes import Lane, MissingWorker, missing_worker, workers_for
from headrace.messages import Member, Outline
from headrace.requests.errors import ApiError
from headrace_gateway.relay import Relay

log = logging.getLogger(__name__)

_FRESH_SECONDS = 1.0
_REST = 20  # asking who waits makes Redis read every followed job, so then rest for this many times as long
_LONGEST_REST_SECONDS = 10.0
_SLICE = 500  # requests that one script looks at, while Redis serves nobody else


class NoWorker(ApiError):
    def __init__(self, reason: str) -> None:
        message = f"{reason}. A named request stays queued, and an unnamed one has to be sent again"
        super().__init__(503, message, code="no_worker", headers={"Retry-After": "5"})


class NoWorkerMonitor:
    def __init__(self, broker: Broker, relay: Relay, timeout_seconds: float) -> None:
        self._broker = broker
        self._relay = relay
        self._timeout_seconds = timeout_seconds
        self._members: list[Member] = []
        self._good_until = self._rest_until = 0.0
        self._since: dict[str, float] = {}  # when each reason that is not temporary was first seen

    async def on(self, lanes: Iterable[Lane]) -> str | None:
        """Return a warning if any of these lanes has no worker."""
        return next((it.message for it in (await self._find(list(dict.fromkeys(lanes)))).values()), None)

    async def of(self, uids: Iterable[str] = (), batch: str = "") -> str | None:
        """Return a warning if these requests, or this batch's rows, wait on a lane that has no worker."""
        found = await self._find(await self._broker.readings.waiting_lanes())
        waits = await self._broker.readings.waits(uids, batch) if found else []
        return next((found[wait.lane].message for wait in waits if wait.lane in found), None)

    async def review(self, backlog: Collection[Lane]) -> None:
        """Warn the clients whose jobs have no worker, and fail those that waited too long. Runs with each heartbeat."""
        found, now, followers = await self._find(backlog), time.monotonic(), self._relay.followers
        lasting = {it.message for it in found.values() if not it.temporary}
        for message in lasting - self._since.keys():
            log.warning("jobs are waiting: %s", message)
        self._since = {message: self._since.get(message, now) for message in lasting}

        if found and now < self._rest_until:
            return
        uids, waits = list(followers) if found else [], []
        for start in range(0, len(uids), _SLICE):
            waits += await self._broker.readings.waits(uids[start : start + _SLICE])
        self._rest_until = now + min(_REST * (time.monotonic() - now), _LONGEST_REST_SECONDS)
        waits = [wait for wait in waits if wait.lane in found]
        warnings = {wait.uid: found[wait.lane].message for wait in waits}
        for uid, own in followers.items():
            for follower in own:
                follower.warning = warnings.get(uid)
        for wait in waits if self._timeout_seconds else ():
            if now - self._since.get(message := found[wait.lane].message, now) >= self._timeout_seconds:
                for follower in followers.get(wait.uid, ()):
                    if follower.outlines and not _begun(wait, follower.outlines):
                        follower.dismiss(NoWorker(message))

    async def _find(self, lanes: Collection[Lane]) -> dict[Lane, MissingWorker]:
        """Find the lanes with no worker. A cached list of members may show that all is well, but never a fault."""
        if not all(time.monotonic() < self._good_until and workers_for(lane, self._members) for lane in lanes):
            self._members, self._good_until = await self._broker.members(), time.monotonic() + _FRESH_SECONDS
        return {lane: it for lane in lanes if (it := missing_worker(lane, self._members))}


def _begun(wait: Wait, outlines: Sequence[Outline]) -> bool:
    """Whether a worker has had any of the request's jobs on that lane, which gives them out in order."""
    return not wait.fresh or any(outline.task == wait.lane.task for outline in outlines[: wait.job])
