"""Captures launches as a CUDA graph, which replays them all for the price of one."""

import statistics
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch

Work = Callable[[], None]


def can_capture(device: torch.device) -> bool:
    """False in Triton's interpreter."""
    return device.type == "cuda"


def new_pool() -> Any:
    """Memory for graphs that never run at once, and keep nothing in it from one replay to the next."""
    return torch.cuda.graph_pool_handle()


def capture(work: Work, pool: Any = None) -> Work:
    """Run `work` to compile its kernels, and return a function that replays it. Raises if it reads on the host."""
    work()
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")  # found in a capture, such a read would leave the stream unusable
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    graph, stream = torch.cuda.CUDAGraph(), _stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # and not `torch.cuda.graph`, which collects garbage each time
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph.replay


def seconds_of(work: Work) -> float:
    """The device's time for `work`: the median of a few replays."""
    replay, events = capture(work), [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for event in events:
        replay()
        event.record()
    events[-1].synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in pairwise(events))) / 1000


@cache
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
