"""What a model's weights take, and how much is left for its KV cache."""

import socket

from headrace.observability.diagnosis.workers import Setup
from headrace_worker.engine.loading.host import total_memory, usable_cores
from headrace_worker.engine.loading.selection import Selection, Source
from headrace_worker.engine.paged.runner import PAGE

MB = 1 << 20
_HOST_SHARE = 0.5  # of free memory, for the KV cache; Redis and the other services may live on this host too
_GPU_SHARE = 0.9
_GPU_RESERVE = 1536 * MB  # for a step's activations and logits, and the CUDA graphs
_MOST_CONTEXTS = 256  # a default pool is no larger than so many sequences of full length
_EIGHT_BIT_BYTES = 34 / 32  # each group has a scale


def number_bytes(chosen: Selection, source: Source) -> float:
    """Return the bytes that one weight takes in memory."""
    if source.forward == "kernels":
        return _EIGHT_BIT_BYTES if chosen.eight_bit else 2
    return 4 if chosen.device == "cpu" else 2


def weight_bytes(chosen: Selection) -> int:
    return int(sum(source.checkpoint.parameters() * number_bytes(chosen, source) for source in chosen.sources))


def cache_budget(chosen: Selection, free: int) -> int:
    """Return the bytes that the KV cache may take. `free` is what the device has left beside the weights."""
    if asked := chosen.config.kv_cache_mb:
        return asked * MB
    if chosen.device == "cpu":
        # A worker with only some of the cores shares the host with others, whose caches have yet to fill.
        return max(0, int(free * _HOST_SHARE * min(chosen.threads / usable_cores(), 1)))
    return max(0, int(free * _HOST_SHARE if chosen.device == "mps" else (free - _GPU_RESERVE) * _GPU_SHARE))


def pages_for(chosen: Selection, page_bytes: int, free: int) -> int:
    pages = cache_budget(chosen, free) // page_bytes
    return pages if chosen.config.kv_cache_mb else min(pages, _MOST_CONTEXTS * -(-chosen.context // PAGE))


def setup_of(chosen: Selection, path: str, weights: int, kv_bytes: int, kv_tokens: int, fingerprint: str = "") -> Setup:
    reason = chosen.target.fallback_reason
    if path == "portable" and chosen.device.startswith("cuda"):
        reason = "the Triton kernels failed their check, as its log says"
    return Setup(
        path=path,
        fallback_reason=reason,
        device=chosen.device,
        fingerprint=fingerprint,
        weights=weights,
        kv_bytes=kv_bytes,
        kv_tokens=kv_tokens,
        context=chosen.context,
        host=socket.gethostname(),
        memory=0 if chosen.device.startswith("cuda") else total_memory(),
    )
