"""The checks at load, on the user's own GPU: the kernels against references, and a model's bits against each other."""

import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from headrace_worker.engine.backends.cuda.attention import Heads, PagedAttention
from headrace_worker.engine.backends.cuda.batch import SHORT, Batch, shapes_up_to
from headrace_worker.engine.backends.cuda.linear import PLAIN, Linear, multiply
from headrace_worker.engine.backends.cuda.runner import CHECK_PAGES, CHECK_TOKENS, CudaRunner
from headrace_worker.engine.backends.cuda.sampler import DeviceSampler
from headrace_worker.engine.backends.torch.attention import TorchAttention
from headrace_worker.engine.interface import Unfit
from headrace_worker.engine.paged.runner import PAGE, Span
from headrace_worker.engine.sampling.draw import Draw, Floats, Processors, choose, key_for

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of the largest value in the output

# Two steps, as the start and the length of each span. Only the first has few enough short tiles to split them.
_STEPS = (((0, 37), (280, 1), (240, 20), (0, 1), (254, 3)), ((280, 1), (50, 16), (63, 2)))
_SHORT_WINDOW = 50
_CUT_OFFS = ((0, 1.0, 0.0), (20, 1.0, 0.0), (0, 0.8, 0.0), (50, 0.9, 0.05))  # top-k, top-p and min-p
_PROBE = 280  # tokens; more than one segment of the attention
_CHUNK_ENDS = (7, 130, 131, 250, _PROBE - 3, _PROBE - 2, _PROBE - 1, _PROBE)


def check_attention(attention: PagedAttention) -> None:
    for heads in set(attention.layers):
        shrunk = heads.layer._replace(window=min(heads.layer.window, _SHORT_WINDOW))
        for layer in {heads.layer, shrunk}:
            error = attention_error(heads._replace(layer=layer), attention.dtype, attention.device)
            _require(error, attention.dtype, "attention")


def attention_error(heads: Heads, dtype: torch.dtype, device: torch.device) -> float:
    """The largest error against torch in float32, on random keys in scattered pages whose other slots hold NaN."""
    attention, generator = PagedAttention([heads], CHECK_TOKENS, dtype, device), torch.Generator().manual_seed(0)
    batch, errors = Batch(CHECK_TOKENS, attention.tile_tokens, device), []
    for extents in _STEPS:
        counts = [(start + length) // PAGE + 1 for start, length in extents]
        free = random.Random(0).sample(range(sum(counts)), sum(counts))
        spans = [
            Span(row, [0] * length, start, [free.pop() for _ in range(count)], length)
            for row, ((start, length), count) in enumerate(zip(extents, counts, strict=True))
        ]
        written = [it.pages[at // PAGE] * PAGE + at % PAGE for it in spans for at in range(it.start + len(it.tokens))]
        attention.allocate(sum(counts))
        by_slot = []
        for pool in attention.pools:
            slots = torch.full((len(pool) * PAGE, heads.kv, pool.shape[-1]), torch.nan)
            slots[written] = torch.randn(len(written), *slots.shape[1:], generator=generator)
            pool.copy_(slots.unflatten(0, (-1, PAGE)).transpose(1, 2))
            by_slot.append(slots.to(pool).float())

        inputs = batch.inputs(batch.stage(spans, batch.tables)[0])
        rows = inputs.outputs[: sum(length for _, length in extents)]
        queries = torch.randn(len(inputs.tokens), heads.queries, heads.key_width, generator=generator)
        queries = (queries * 2 / (heads.layer.scale * heads.key_width**0.5)).to(device, dtype)  # scores spread by 2
        found = queries.new_zeros(len(queries), heads.queries, heads.value_width)
        attention.attend(0, inputs, queries, found)
        expected = TorchAttention(spans, device)(queries[rows].float(), by_slot[0], by_slot[1], heads.layer)
        errors.append(_error(found[rows], expected))
    return float(np.max(errors))


def check_product(linear: Linear) -> None:
    """Check the plain kernel, against whose bits all other methods are judged."""
    weight = linear.weight
    inputs = torch.randn(3, weight.shape[1], generator=torch.Generator().manual_seed(0)).to(weight)
    expected = inputs.float() @ weight.float().T
    _require(_error(multiply(inputs, Linear(weight), PLAIN), expected), weight.dtype, "matrix")


def check_sampler(vocab_size: int, columns: int, dtype: torch.dtype, device: torch.device) -> None:
    """The logits have as many `columns` as a step's, so this also compiles the very kernels that will serve."""
    draws = [Draw(key_for(0, 0, 0, at), 0.8, *cut_offs) for at, cut_offs in enumerate(_CUT_OFFS * 2)]
    mask = random.Random(0).randbytes(-(-vocab_size // 8))
    processors = Processors(
        [], np.arange(0, vocab_size, 3), 1.5, [(np.array([1]), np.array([2], np.float32))], mask, [2]
    )
    draws += [replace(draw, processors=processors, logprobs=2) for draw in draws]
    logits = (3 * torch.randn(len(draws), columns, generator=torch.Generator().manual_seed(0))).to(dtype)
    sampler, requests = DeviceSampler(vocab_size, device), [(at, draw, None) for at, draw in enumerate(draws)]
    found = sampler.read(sampler.queue(logits.to(device)[:, :vocab_size], requests), requests)
    wrong = 0
    for row, draw, (token, logprob) in zip(logits[:, :vocab_size].float().numpy(), draws, found, strict=True):
        right_token, right = choose(row, draw)
        wrong += token != right_token or bool(logprob and right and not abs(logprob.logprob - right.logprob) < 1e-3)
    if wrong > 1:  # rounding may turn one close draw
        raise Unfit(f"the sampling kernels differ from the reference in {wrong} of {len(draws)} draws")


def other_bits(runner: CudaRunner) -> str:
    """Say where a token's logits differ from those of one prefill by itself. Empty if they never do."""
    probe = random.Random(0).choices(range(runner.model.vocab_size), k=_PROBE)
    pages = list(range(-(-_PROBE // PAGE)))

    def logits(start: int, end: int, company: Sequence[Span] = ()) -> Floats:
        return runner.launch([*company, Span(0, probe[start:end], start, pages, 1)]).logits(0).copy()

    def company(tokens: int, each: int) -> list[Span]:
        """They all write the same keys to the same pages."""
        lengths = (min(each, tokens - at) for at in range(0, tokens, each))
        return [Span(row, probe[:it], 0, range(len(pages), CHECK_PAGES), 0) for row, it in enumerate(lengths, 1)]

    def others() -> Iterator[tuple[str, Floats]]:
        chunks = [logits(start, end) for start, end in zip((0, *_CHUNK_ENDS), _CHUNK_ENDS, strict=False)]
        yield "when it is read in chunks and then decoded", chunks[-1]
        for size in sorted({shape.tokens for shape in shapes_up_to(runner.step_tokens)}):
            yield f"in a step of {size} decodes", logits(_PROBE - 1, _PROBE, company(size - 1, SHORT))
            if size > SHORT:
                prompts = company(size - SHORT - 1, 4 * PAGE)
                yield f"in a step of {size} tokens of prompts", logits(_PROBE - SHORT - 1, _PROBE, prompts)

    alone = logits(0, _PROBE)
    for case, found in others():
        if differing := int((found != alone).sum()):
            return f"{differing} of a token's {len(alone)} logits change {case}"
    return ""


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).abs().max() / expected.abs().max())


def _require(error: float, dtype: torch.dtype, kernel: str) -> None:
    if not error <= TOLERANCE[dtype]:
        raise Unfit(f"the {kernel} kernel differs from the reference by {error:.2g}")
