"""Step costs from a GPU's published figures and a model's dimensions: a roofline, at a share of each peak."""

from typing import NamedTuple

from msgspec import Struct

from headrace_planner.device import Costs, Count, Device
from headrace_planner.trace import Unplannable
from headrace_worker.engine.paged.runner import PAGE

# Assumed, not measured.
_ARITHMETIC_SHARE, _BANDWIDTH_SHARE = 0.6, 0.75
_HOST_SECONDS, _HOST_SECONDS_EACH = 1e-3, 20e-6  # for a step, and for each sequence in it
_LINK = 25.0

# A real worker's defaults on a GPU.
_STEP_TOKENS, _MEMORY_SHARE, _RESERVE = 2048, 0.9, 1.5 * 2**30


class Gpu(NamedTuple):
    teraflops: float  # dense, in bfloat16
    terabytes_a_second: float
    gigabytes: float
    watts: float
    price: float  # an hour; a round guess, and the only figure here that is not the maker's


GPUS = {
    "a100": Gpu(312, 2.039, 80, 400, 2),
    "h100": Gpu(989, 3.35, 80, 700, 3),
    "h200": Gpu(989, 4.8, 141, 700, 4),
    "l40s": Gpu(362, 0.864, 48, 350, 1),
}


class Shape(Struct, frozen=True):
    """The fields of a config.json that size a dense decoder with a gated feed-forward layer."""

    num_hidden_layers: Count
    hidden_size: Count
    intermediate_size: Count
    vocab_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    tie_word_embeddings: bool = False
    num_experts: int | None = None
    num_local_experts: int | None = None
    n_routed_experts: int | None = None


SHAPES = {
    "Qwen/Qwen3-8B": Shape(36, 4096, 12288, 151936, 32, 8, 128),
    "Qwen/Qwen3-32B": Shape(64, 5120, 25600, 151936, 64, 8, 128),
}


def derive(name: str, model: str, shape: Shape) -> Device:
    """Estimate what a model costs on the GPU `name`, with 16-bit weights and KV cache."""
    if shape.num_experts or shape.num_local_experts or shape.n_routed_experts:
        raise Unplannable(f"{model} is a mixture of experts, whose costs cannot be derived; use `headrace measure`")
    gpu, layers, width = GPUS[name], shape.num_hidden_layers, shape.hidden_size
    head = shape.head_dim or width // shape.num_attention_heads
    queries, keys = head * shape.num_attention_heads, head * (shape.num_key_value_heads or shape.num_attention_heads)
    body, vocabulary = layers * width * (2 * queries + 2 * keys + 3 * shape.intermediate_size), width * shape.vocab_size
    weight_bytes, token_bytes = 2 * (body + vocabulary * (2 - shape.tie_word_embeddings)), 4 * layers * keys

    pages = int((gpu.gigabytes * 1e9 - weight_bytes - _RESERVE) * _MEMORY_SHARE) // (PAGE * token_bytes)
    if pages < 2:
        raise Unplannable(
            f"{model} has {weight_bytes / 1e9:.0f} GB of weights, which leave no room on one {name}; "
            "choose a larger GPU or a smaller model"
        )
    flops, bandwidth = gpu.teraflops * 1e12 * _ARITHMETIC_SHARE, gpu.terabytes_a_second * 1e12 * _BANDWIDTH_SHARE
    reading, per_token = 2 * (body + vocabulary) / bandwidth, 2 * body / flops
    ridge = max(2, round(reading / per_token))  # up to here, arithmetic hides behind reading the weights
    floor = reading + _HOST_SECONDS
    costs = Costs(
        by_tokens=[(1, floor), (ridge, floor), (2 * ridge, floor + ridge * per_token)],
        per_sequence=_HOST_SECONDS_EACH,
        per_cached=token_bytes / bandwidth,
        per_pair=4 * layers * queries / flops,
    )
    return Device(
        name=name,
        model=model,
        costs=costs,
        pages=pages,
        page_bytes=PAGE * token_bytes,
        step_tokens=_STEP_TOKENS,
        link=_LINK,
        price=gpu.price,
        watts=gpu.watts,
    )
