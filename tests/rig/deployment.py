"""A deployment for a test to break."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from headrace import Answer, Chunk, Client
from headrace.broker import Broker, persist
from headrace.broker.records import State
from headrace.messages import Entry, Member
from headrace.settings.common import CommonSettings
from rig.gate import Gate
from rig.stack import PATIENCE, Process, RedisServer, Stack, wait_for
from rig.toy import MODEL, PROMPT, TOY

T = TypeVar("T")

PREFIX = "headrace:{default}:"
PYTHONPATH = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
# A process that is to die has the short lease. The rest have one that a busy machine does not make them miss.
SHORT_LEASE, LEASE = 1, 4
ENDLESS_LEASE = 3600  # for tests that count takeovers, where a lease missed by accident would be one too many


class Worker(Process):
    gate: Gate
    name: str


class Deployment:
    """Starts workers in `stack`, against a gateway and an aggregator that may be another stack's."""

    def __init__(self, stack: Stack, gateway: Process, client: Client, redis: RedisServer) -> None:
        self.stack, self.gateway, self.client, self.redis = stack, gateway, client, redis

    def worker(self, hold: int | None = None, env: dict[str, str] | None = None, **settings: Any) -> Worker:
        """Started but not yet ready. Its choices stop after `hold` tokens."""
        name = f"{self.stack.directory.name}-{len(self.stack.processes)}"
        gate = Gate(self.stack.directory / f"{name}.gate")
        gate.open() if hold is None else gate.hold(hold)
        launcher = [sys.executable, "-m", "rig.launcher", str(gate.path)]
        settings = {"model": MODEL, "name": name, "tasks": "mmlu,infobench,chat,completion"} | settings
        worker = self.stack.worker({"PYTHONPATH": PYTHONPATH, **(env or {})}, launcher, **settings)
        worker.gate, worker.name = gate, name
        return worker

    def submit(self, prompt: Any = PROMPT, **options: Any) -> str:
        return self.client.submit(prompt, **TOY | options)

    def wait(self, request_id: str) -> Answer:
        return self.client.wait(request_id, PATIENCE)

    def abort(self, request_id: str) -> Answer:
        self.client.abort(request_id)
        return self.wait(request_id)

    def ask_broker(self, question: Callable[[Broker], Awaitable[T]]) -> T:
        async def ask() -> T:
            broker = Broker(CommonSettings(redis_url=self.stack.common["redis_url"]))
            try:
                return await asyncio.wait_for(persist(lambda: question(broker)), PATIENCE)
            finally:
                await broker.close()

        return asyncio.run(ask())

    def keys(self, pattern: str) -> list[str]:
        with self.redis.client() as redis:
            return sorted(key.removeprefix(PREFIX) for key in redis.keys(PREFIX + pattern))

    def state(self, request_id: str) -> State:
        async def read(broker: Broker) -> State:
            uid = (await broker.find("default", request_id)).request.uid
            return (await broker.collect([uid]))[uid]

        return self.ask_broker(read)

    def journal(self, request_id: str) -> list[Entry]:
        return self.state(request_id).journals.get(0, [])

    def await_journal(self, request_id: str, tokens: int) -> None:
        def full() -> bool:
            return sum(len(entry.tokens) for entry in self.journal(request_id)) >= tokens

        wait_for(full, f"{tokens} tokens in the journal", every=0.05)

    def member(self, worker: Worker) -> Member | None:
        """As of its latest heartbeat; None once its lease has gone."""
        return next((member for member in self.ask_broker(Broker.members) if member.name == worker.name), None)

    def await_figure(self, worker: Worker, name: str, value: int) -> None:
        def reached() -> bool:
            member = self.member(worker)
            return bool(member and member.figures.get(name) == value)

        wait_for(reached, f"{worker.name} to report {name} = {value}", every=0.05)

    def end_leases(self) -> None:
        """Skip to the moment when the lease runs out for every worker that holds jobs."""
        with self.redis.client() as redis:
            for key in self.keys("held:*"):
                redis.zadd(PREFIX + "members", {key.removeprefix("held:"): 0}, xx=True)

    def await_leases(self, seconds: float) -> None:
        """Wait until the clock that leases run on has moved so far."""

        def clock() -> float:
            now = self.ask_broker(lambda broker: broker.client.command(lambda r: r.hget(PREFIX + "clock", "time")))
            return int(now) / 1000

        end = clock() + seconds
        wait_for(lambda: clock() >= end, f"{seconds} s of heartbeats", every=0.1)


def read(chunks: Iterable[Chunk], characters: int | None = None) -> str:
    """The text of a stream, to its end or until there is so much."""
    text = ""
    for chunk in chunks:
        text += chunk.text
        if characters is not None and len(text) >= characters:
            break
    return text
