"""A whole deployment in the test's own event loop: the real services on fakeredis, with a scripted engine."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import httpx
import pytest

from headrace.broker import Broker
from headrace.settings.common import AggregatorSettings, CommonSettings
from headrace.settings.gateway import GatewaySettings
from headrace.settings.worker import WorkerSettings
from headrace_aggregator.main import Aggregator
from headrace_gateway.gateway import Gateway
from headrace_gateway.main import listen, serve
from headrace_worker.main import Worker
from rig.scripted import ScriptedEngine
from rig.stack import until


class Client(httpx.AsyncClient):
    gateway: Gateway
    serving: asyncio.Task[None]

    async def ask(self, path: str = "/v1/completions", expect: int = 200, **body: Any) -> Any:
        reply = await self.post(path, json=body)
        assert reply.status_code == expect, reply.text
        return reply.json()

    async def chat(self, expect: int = 200, **body: Any) -> Any:
        return await self.ask(
            "/v1/chat/completions", expect, **{"messages": [{"role": "user", "content": "Hi"}]} | body
        )

    async def events(self, path: str = "/v1/completions", last: str = "", **body: Any) -> list[tuple[str, Any]]:
        """Each event's id and data, up to [DONE]. With no body it is a GET."""
        headers, content = {"Last-Event-ID": last} if last else {}, {"stream": True} | body if body else None
        reply = await self.request("POST" if body else "GET", path, json=content, headers=headers)
        assert reply.status_code == 200, reply.text
        *blocks, done = filter(None, re.sub(r"(?m)^:.*\n+", "", reply.text).split("\n\n"))
        assert done == "data: [DONE]"
        fields = [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]
        return [(event.get("id", ""), json.loads(event["data"])) for event in fields]


class Deployment:
    def __init__(self, redis_url: str) -> None:
        self.redis_url = redis_url
        self._tasks: list[asyncio.Task[None]] = []
        self._brokers: list[Broker] = []
        self._clients: list[Client] = []
        self.broker = self._broker(CommonSettings(redis_url=redis_url))

    async def whole(self, engine: ScriptedEngine | None = None, **settings: Any) -> Client:
        self.aggregator()
        await self.worker(engine or ScriptedEngine())
        return await self.gateway(**settings)

    async def gateway(self, **fields: Any) -> Client:
        settings = GatewaySettings(**{"redis_url": self.redis_url, "port": 0, "drain_seconds": 0} | fields)
        listener, gateway = listen(settings), Gateway(settings, self._broker(settings))
        url, limits = f"http://127.0.0.1:{listener.getsockname()[1]}", httpx.Limits(max_connections=None)
        client = Client(base_url=url, timeout=60, limits=limits, verify=False, trust_env=False)
        client.gateway, client.serving = gateway, self._start(serve(gateway, listener))
        self._clients.append(client)
        await until(lambda: gateway.heartbeat.connected, "the gateway")
        return client

    async def worker(self, engine: ScriptedEngine) -> asyncio.Task[None]:
        task = self.loading_worker(lambda _: engine, model=engine.card.model)

        async def ready() -> bool:
            return any(it.ready and it.model == engine.card.model for it in await self.broker.members())

        await until(ready, "the worker")
        return task

    def loading_worker(self, load: Any, **fields: Any) -> asyncio.Task[None]:
        settings = WorkerSettings(redis_url=self.redis_url, batch_window_ms=0, **fields)
        return self._start(Worker(settings, self._broker(settings), load).run())

    def aggregator(self, **fields: Any) -> None:
        settings = AggregatorSettings(redis_url=self.redis_url, **fields)
        self._start(Aggregator(settings, self._broker(settings)).run())

    async def close(self) -> None:
        for client in self._clients:
            await client.aclose()
        for task in self._tasks:
            task.cancel()
        outcomes = await asyncio.gather(*self._tasks, return_exceptions=True)
        for broker in self._brokers:
            await broker.close()
        assert not [outcome for outcome in outcomes if isinstance(outcome, Exception)]

    def _broker(self, settings: CommonSettings) -> Broker:
        self._brokers.append(Broker(settings))
        return self._brokers[-1]

    def _start(self, service: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.append(asyncio.create_task(service))
        return self._tasks[-1]


@pytest.fixture
async def deployment(fake_redis_url: str) -> AsyncIterator[Deployment]:
    made = Deployment(fake_redis_url)
    yield made
    await made.close()


@pytest.fixture
async def on_real_redis(needs_redis: None, stack: Any) -> AsyncIterator[tuple[Deployment, Any]]:
    """With its own Redis, which the test may kill."""
    redis = stack.redis(appendfsync="no")
    made = Deployment(redis.url)
    yield made, redis
    await made.close()


@pytest.fixture
def graph() -> str:
    return "Directed edges: 0 -> 1, weight 4; 1 -> 2, weight 5; 0 -> 2, weight 20. Find the shortest path from 0 to 2."
