"""Captures launches as a CUDA graph, which replays them all for the price of one."""

import statistics
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch

Work = Callable[[], None]


def can_capture(device: torch.device) -> bool:
    """False in Triton's interpreter."""
    return device.type == "cuda"


class Pool(NamedTuple):
    """Memory for graphs that never run at once, and keep nothing in it from one replay to the next."""

    handle: Any
    stream: Any  # for capturing them; cuBLAS's workspace belongs to a stream, and goes with the graphs


def new_pool() -> Pool:
    return Pool(torch.cuda.graph_pool_handle(), torch.cuda.Stream())


def capture(work: Work, pool: Pool) -> Work:
    """Run `work` to compile its kernels, and return a function that replays it. Raises if it reads on the host."""
    work()
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")  # found in a capture, such a read would leave the stream unusable
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    # During a capture torch reclaims nothing: neither what those runs have left, nor the pools of dead graphs.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(pool.stream):  # and not `torch.cuda.graph`, which collects garbage each time
        graph.capture_begin(pool.handle, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph.replay


def seconds_of(work: Work) -> float:
    """The device's time for `work`: the median of a few replays."""
    pool = Pool(torch.cuda.graph_pool_handle(), _timing_stream(torch.cuda.current_device()))
    replay, events = capture(work, pool), [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for event in events:
        replay()
        event.record()
    events[-1].synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in pairwise(events))) / 1000


@cache
def _timing_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
