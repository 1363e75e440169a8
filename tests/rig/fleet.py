"""Workers with a tiny model on the CPU kernels, between which jobs move."""

import sys
from collections.abc import Sequence
from typing import Any

from headrace import Client
from headrace.messages import Member, decode
from rig.deployment import ENDLESS_LEASE, PREFIX, PYTHONPATH, Deployment
from rig.stack import LOADING_PATIENCE, PATIENCE, Process, RedisServer, Stack, wait_for
from rig.staged import Script

TOKENS = 48
OPTIONS = {"task": "completion", "max_tokens": TOKENS, "ignore_eos": True, "seed": 1, "extra": {"logprobs": 1}}


class Worker(Process):
    name: str
    script: Script


class Fleet:
    def __init__(self, stack: Stack, gateway: Process, client: Client, redis: RedisServer, model: str) -> None:
        self.stack, self.gateway, self.client, self.redis, self.model = stack, gateway, client, redis, model
        self.deployment = Deployment(stack, gateway, client, redis)

    def worker(self, name: str, inside: Sequence[str] = (), **settings: Any) -> Worker:
        """Its lease ends only by `kill`, and a move waits for as long as a test holds it."""
        script = Script(self.stack.directory / f"{name}.script")
        script.set()
        usual = {"model": self.model, "name": name, "tasks": "mmlu,infobench,chat,completion", "threads": 1}
        usual |= {"kv_cache_mb": 16, "step_tokens": 64, "lease_seconds": ENDLESS_LEASE, "transfer_seconds": PATIENCE}
        launcher = [*inside, sys.executable, "-m", "rig.staged", str(script.path)]
        worker = self.stack.worker({"PYTHONPATH": PYTHONPATH}, launcher, **usual | settings)
        worker.name, worker.script = name, script
        return worker

    def await_ready(self, *workers: Worker) -> None:
        def ready() -> bool:
            assert all(worker.alive for worker in workers), [worker.output for worker in workers]
            return all((member := self.member(worker)) and member.load for worker in workers)

        wait_for(ready, "the workers to be ready", LOADING_PATIENCE, every=0.05)
        self.await_heartbeats(*workers)

    def await_heartbeats(self, *workers: Worker) -> None:
        """Until each has seen the others as they are now, and has told how it stands itself."""
        with self.redis.client() as redis:
            ids = [self.member(worker).id for worker in workers]
            for _ in range(2):
                before = redis.zmscore(PREFIX + "members", ids)
                wait_for(
                    lambda before=before: all(map(float.__ne__, redis.zmscore(PREFIX + "members", ids), before)),
                    "a heartbeat of each worker",
                )

    def kill(self, worker: Worker) -> None:
        """And skip to the end of its lease."""
        member = self.member(worker)
        worker.kill()
        with self.redis.client() as redis:
            redis.zadd(PREFIX + "members", {member.id: 0})
        wait_for(lambda: not self.member(worker), f"{worker.name} to be missed")

    def member(self, worker: Worker) -> Member | None:
        with self.redis.client() as redis:
            members = [decode(record.encode(), Member) for record in redis.hvals(PREFIX + "about")]
        return next((member for member in members if member.name == worker.name), None)

    def submit(self, prompt: Any, **options: Any) -> str:
        return self.client.submit(prompt, model=self.model, **OPTIONS | options)

    def answer(self, request: str) -> list[Any]:
        """All that the client gets of it, logprobs too: those differ with any bit of any page."""
        answer = self.client.wait(request, PATIENCE)
        assert answer.status == "completed"
        return [choice.raw for choice in answer.choices]

    def moves(self) -> tuple[int, int]:
        status = self.client.status()
        return status["handovers"], status["migrations"]

    def computed(self, *workers: Worker) -> int:
        self.await_heartbeats(*workers)
        return sum(self.member(worker).figures.get("computed_tokens", 0) for worker in workers)

    def await_empty(self, *workers: Worker) -> None:
        self.await_heartbeats(*workers)
        wait_for(
            lambda: not any((load := self.member(worker).load).pages_used or load.jobs for worker in workers),
            "all pages to be freed",
        )
