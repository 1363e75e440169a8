"""Keeps long computations off the event loop, where every open stream would wait for them."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Up to this many bytes of input, the usual work is quicker than a switch of threads, and the worst takes 25 ms.
SMALL = 4096


async def computed(work: Callable[[], T], *, long: bool) -> T:
    """Run `work` on a thread if it is `long`, and otherwise at once."""
    return await asyncio.to_thread(work) if long else work()
