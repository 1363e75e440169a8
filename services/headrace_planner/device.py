"""What one worker has, and what a step costs it: derived from a GPU's published figures, or measured."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from statistics import median
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from headrace_planner.simulation import Unplannable
from headrace_worker.engine.paged.runner import PAGE, ModelRunner, Span

Positive = Annotated[float, Meta(gt=0, le=1e15)]
NotNegative = Annotated[float, Meta(ge=0, le=1e15)]
Count = Annotated[int, Meta(ge=1)]

# Assumed, not measured.
_ARITHMETIC_SHARE, _BANDWIDTH_SHARE = 0.6, 0.75
_HOST_SECONDS, _HOST_SECONDS_EACH = 1e-3, 20e-6  # for a step, and for each sequence in it
_LINK = 25.0

# A real worker's defaults on a GPU.
_PLACES, _STEP_TOKENS, _MEMORY_SHARE, _RESERVE = 256, 2048, 0.9, 1.5 * 2**30

_STREAMS, _CONTEXT = 8, 512  # the sequences and the tokens of context that a measurement uses
_TABLE = 2 * _CONTEXT // PAGE  # pages of each stream

Spans = tuple[tuple[int, int], ...]  # as Costs.of takes them


class Costs(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a step costs, in seconds."""

    by_tokens: list[tuple[Count, Positive]]  # (tokens, seconds) with no context; linear between and beyond
    per_step: NotNegative = 0.0  # what storing and sending its tokens takes from the same cores
    per_sequence: NotNegative = 0.0  # for a sequence's logits and sampling
    per_cached: NotNegative = 0.0  # for each token of context that a decoding sequence reads
    per_pair: NotNegative = 0.0  # for each prompt token and each earlier token that it attends to

    def __post_init__(self) -> None:
        rising = all(one[0] < two[0] and one[1] <= two[1] for one, two in pairwise(self.by_tokens))
        if len(self.by_tokens) < 2 or not rising:
            raise ValueError("by_tokens needs two points or more, in rising order")

    def of(self, spans: Iterable[tuple[float, int]]) -> float:
        """Return one step's seconds. A span is the tokens that a sequence has computed, and those it computes now."""
        total, seconds = 0, self.per_step
        for start, tokens in spans:
            total += tokens
            attention = self.per_cached * start if tokens == 1 else self.per_pair * tokens * (start + tokens / 2)
            seconds += self.per_sequence + attention
        above = bisect_left(self.by_tokens, (total, 0.0), 1, len(self.by_tokens) - 1)
        (few, quick), (many, slow) = self.by_tokens[above - 1 : above + 1]
        return seconds + quick + (slow - quick) * max(total - few, 0) / (many - few)


class Device(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A device with one model on it. `headrace measure` writes one as JSON."""

    name: str
    model: str
    measured: bool = False
    costs: Costs
    pages: Count
    page_bytes: Count
    step_tokens: Count
    places: Count = 32  # as --batch-max-size
    link: Positive = 10.0  # to other workers, in gigabits a second
    price: NotNegative | None = None  # an hour
    watts: NotNegative | None = None


class Gpu(NamedTuple):
    teraflops: float  # dense, in bfloat16
    terabytes_a_second: float
    gigabytes: float
    watts: float
    price: float  # an hour; a round estimate, and the only figure here that is not the maker's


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
    """Estimate a model's costs on the GPU `name`: a roofline at a share of each peak, with 16-bit weights and cache."""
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
        places=_PLACES,
        link=_LINK,
        price=gpu.price,
        watts=gpu.watts,
    )


def measure_costs(
    model: ModelRunner, step_tokens: int, rounds: int, clock: Callable[[], float] = time.perf_counter
) -> Costs:
    """Time a model's steps, overwriting its pages. Each round tries every kind, so a slow spell skews none alone."""
    needed = max(_STREAMS * _TABLE, -(-(_CONTEXT + step_tokens) // PAGE) + 1)
    if model.pages < needed:
        raise Unplannable(
            f"measuring needs a KV cache of {needed * model.page_bytes // 2**20 + 1} MB; raise --kv-cache-mb"
        )

    def timed(spans: Spans) -> float:
        batch = [
            Span(at, [0] * tokens, start, range(at * _TABLE, at * _TABLE + -(-(start + tokens) // PAGE)), 1)
            for at, (start, tokens) in enumerate(spans)
        ]
        began = clock()
        model.launch(batch).logits(0)  # which waits for a GPU
        return clock() - began

    timed(((0, PAGE),))
    for page in range(1, needed):  # memory that was never written is one page of zeros, and always in the CPU's cache
        model.copy_page(0, page)

    chunk = max(step_tokens, 2 * _STREAMS)
    sizes = sorted({_STREAMS, chunk, *(size for size in (1, 2, 4, 16, 32, 128, 512) if size < chunk)})
    fresh, streams, deep = ((0, 1),) * _STREAMS, ((_CONTEXT, 1),) * _STREAMS, ((_CONTEXT, chunk),)
    samples: dict[Spans, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for spans in (*(((0, size),) for size in sizes), fresh, streams, deep):
            samples[spans].append(timed(spans))
    took = {spans: median(seconds) for spans, seconds in samples.items()}

    per_sequence = max(took[fresh] - took[((0, _STREAMS),)], 0) / (_STREAMS - 1)
    per_cached = max(took[streams] - took[fresh], 0) / (_STREAMS * _CONTEXT)
    per_pair = max(took[deep] - took[((0, chunk),)], 0) / (chunk * _CONTEXT)
    rest = (took[((0, size),)] - per_sequence - (size > 1) * per_pair * size * size / 2 for size in sizes)
    table = list(zip(sizes, accumulate((max(seconds, 1e-6) for seconds in rest), max), strict=True))
    return Costs(by_tokens=table, per_sequence=per_sequence, per_cached=per_cached, per_pair=per_pair)
