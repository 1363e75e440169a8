"""What a model's weights take and what is left for its KV cache: for a worker, or as a forecast that loads nothing."""

import json
import socket
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants
from msgspec.structs import replace

from headrace.observability.diagnosis.workers import Setup
from headrace_worker.engine.interface import EngineConfig, LoadError, one_line
from headrace_worker.engine.loading.host import free_memory, total_memory, usable_cores
from headrace_worker.engine.loading.selection import Selection, Source, kernels_name
from headrace_worker.engine.models.precision import BYTES_PER_WEIGHT
from headrace_worker.engine.paged.runner import PAGE

MB = 1 << 20
_HOST_SHARE = 0.5  # of free memory, for the KV cache; Redis and the other services may live on this host too
_GPU_SHARE = 0.9
_GPU_RESERVE = 1536 * MB  # for a step's activations and logits, and the CUDA graphs
_MOST_CONTEXTS = 256  # a default pool is no larger than so many sequences of full length


def weight_bytes(chosen: Selection) -> int:
    """Return the memory that the weights of the model and its draft take."""
    return int(sum(_weight_bytes(chosen, source) for source in chosen.sources))


def _weight_bytes(chosen: Selection, source: Source) -> float:
    precision, shape = source.precision, source.info.shape
    if source.forward != "kernels" or not shape or chosen.on_cuda:
        return source.parameters.total() * _number_bytes(chosen)
    sizes = {stored: BYTES_PER_WEIGHT[precision.bits_for(stored)] for stored in source.parameters}
    widest = max(source.parameters)  # which the output layer is among
    more_for_output = BYTES_PER_WEIGHT[precision.bits_for(widest, output=True)] - sizes[widest]
    total = sum(count * sizes[stored] for stored, count in source.parameters.items())
    return total + shape.vocab_size * shape.hidden * more_for_output


def _number_bytes(chosen: Selection) -> int:
    """Return the size of a number in torch's tensors."""
    return 4 if chosen.device == "cpu" else 2


def cache_budget(chosen: Selection, free: int) -> int:
    """Return the bytes that the KV cache may take. `free` is what the device has left beside the weights."""
    if asked := chosen.config.kv_cache_mb:
        return asked * MB
    share = chosen.config.memory_share
    if chosen.device == "cpu":
        # A worker with only some of the cores shares the host with others, whose caches have yet to fill.
        return max(0, int(free * _HOST_SHARE * (share or min(chosen.threads / usable_cores(), 1))))
    own = free * (share or 1)
    return max(0, int(own * _HOST_SHARE if chosen.device == "mps" else (own - _GPU_RESERVE) * _GPU_SHARE))


def pages_for(chosen: Selection, page_bytes: int, free: int) -> int:
    pages = cache_budget(chosen, free) // page_bytes
    return pages if chosen.config.kv_cache_mb else min(pages, _MOST_CONTEXTS * -(-chosen.context // PAGE))


def setup_of(chosen: Selection, path: str, weights: int, kv_bytes: int, kv_tokens: int) -> Setup:
    return Setup(
        path=path,
        fallback_reason=chosen.target.fallback_reason,
        device=chosen.device,
        weights=weights,
        kv_bytes=kv_bytes,
        kv_tokens=kv_tokens,
        context=chosen.context,
        host=socket.gethostname(),
        memory=0 if chosen.on_cuda else total_memory(),
    )


class Forecast(NamedTuple):
    setup: Setup
    free: int  # bytes of memory, now
    download: int  # bytes of weights that are not here
    folder: Path  # where they go


def forecast(config: EngineConfig, workers: int = 1) -> Forecast:
    """Predict the setup of each of so many workers on one device. Raises LoadError where they would."""
    chosen = Selection(config, with_weights=False)
    weights, (free, total) = weight_bytes(chosen), _room(chosen.device)
    if chosen.target.forward == "kernels":
        path = "native Triton" if chosen.on_cuda else kernels_name(chosen.target.precision.bits)
    else:
        path = "windowed" if not chosen.target.forward else "Triton attention" if chosen.on_cuda else "portable"
    if all(sizes := [_page_bytes(chosen, source) for source in chosen.sources]):
        pages = pages_for(chosen, sum(sizes), free - workers * weights)
        setup = setup_of(chosen, path, weights, pages * sum(sizes), pages * PAGE)
    else:
        setup = setup_of(chosen, path, weights, cache_budget(chosen, free - workers * weights), 0)
    setup = replace(setup, host=chosen.device, memory=total) if total else setup
    download = sum(source.checkpoint.absent_bytes() for source in chosen.sources)
    return Forecast(setup, free, download, Path(constants.HF_HUB_CACHE))


def _room(device: str) -> tuple[int, int]:
    """Return the device's free bytes, and its total if it has memory of its own, or else 0."""
    if not device.startswith("cuda"):
        return free_memory(), 0
    import torch

    try:
        return torch.cuda.mem_get_info(torch.device(device))
    except Exception as error:
        raise LoadError(f"there is no device {device} ({one_line(error)}); check --device") from error


def _page_bytes(chosen: Selection, source: Source) -> int:
    """Return a KV page's size: exact on the CPU kernels, else estimated from config.json, or 0 if that fails."""
    if source.forward == "kernels" and source.info.shape and not chosen.on_cuda:
        from headrace_worker.engine.backends.cpu.cache import page_bytes

        return page_bytes(source.info.shape)
    whole = json.loads((source.checkpoint.folder / "config.json").read_bytes())
    config: dict[str, Any] = whole | (whole.get("text_config") or {})

    def stated(*names: str) -> int:
        return next((value for name in names if isinstance(value := config.get(name), int)), 0)

    heads = stated("num_attention_heads", "n_head")
    head = stated("head_dim") or stated("hidden_size", "n_embd") // (heads or 1)
    numbers = 2 * stated("num_hidden_layers", "n_layer") * (stated("num_key_value_heads") or heads) * head
    return int(PAGE * numbers * _number_bytes(chosen))
