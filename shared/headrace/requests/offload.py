"""Keeps long computations off the event loop, where every open stream would wait for them."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

SMALL = 4096  # bytes of input; the worst such prompt takes 25 ms to route, and the usual one less than a thread's hop


async def computed(work: Callable[[], T], *, long: bool) -> T:
    return await asyncio.to_thread(work) if long else work()
