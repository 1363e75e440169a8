"""The check at load: our kernels against their references, on this device and at this model's shapes."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from headrace_worker.engine.backends.cuda.attention import DecodeAttention, DeviceTables, PromptAttention, cut
from headrace_worker.engine.backends.cuda.sampling import DeviceStep
from headrace_worker.engine.backends.torch.attention import TorchAttention
from headrace_worker.engine.backends.torch.runner import LayerSample, TorchRunner, pack
from headrace_worker.engine.interface import Unfit
from headrace_worker.engine.paged.runner import PAGE, Span
from headrace_worker.engine.sampling.draw import Draw, draw, key_for

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of the largest value in the output

# The start and the length of each span.
_PROMPTS = ((0, 37), (150, 1), (70, 20), (0, 1))
_DECODES = ((150, 1), (0, 1), (63, 2))
_SHORT_WINDOW = 50
_CUT_OFFS = ((0, 1.0, 0.0), (20, 1.0, 0.0), (0, 0.8, 0.0), (50, 0.9, 0.05))  # top-k, top-p and min-p


def check_kernels(model: TorchRunner) -> None:
    """Raises if a kernel disagrees, or cannot be compiled."""
    kinds = {(*(entry.shape for entry in sample[:3]), sample.layer): sample for sample in model.samples}
    with torch.cuda.device_of(model.samples[0].key):
        for sample in kinds.values():
            shrunk = sample.layer._replace(window=min(sample.layer.window, _SHORT_WINDOW))
            for layer in {sample.layer, shrunk}:
                error = attention_error(sample._replace(layer=layer))
                if not error <= TOLERANCE[sample.key.dtype]:
                    raise Unfit(f"the attention kernel differs from the reference by {error:.2g}")
        _check_sampling(model.vocab_size, model.samples[0].key)


def attention_error(sample: LayerSample) -> float:
    """The worse of a step with prompts and a step of decodes, against float32 on random keys."""
    errors = []
    for extents in (_PROMPTS, _DECODES):
        spans, query, keys, values = _random_step(sample, extents)
        tables = DeviceTables(query.device)
        tiles = torch.from_numpy(cut(spans, tables.update(spans), 1)).to(query.device)
        attention = PromptAttention(spans, tables) if extents is _PROMPTS else DecodeAttention(tiles, tables.tensor)
        found = attention(query, keys, values, sample.layer)
        expected = TorchAttention(spans, query.device)(query.float(), keys.float(), values.float(), sample.layer)
        errors.append((found - expected).abs().max() / expected.abs().max())
    return float(torch.stack(errors).max())


def _random_step(sample: LayerSample, extents: Sequence[tuple[int, int]]) -> tuple[list[Span], Tensor, Tensor, Tensor]:
    """Pages are out of order, and the slots that no sequence has written hold NaN."""
    generator = torch.Generator().manual_seed(0)
    counts = [(start + length) // PAGE + 1 for start, length in extents]
    pages = random.Random(0).sample(range(sum(counts)), sum(counts))
    spans = [
        Span(row, [0] * length, start, [pages.pop() for _ in range(count)], 0)
        for row, ((start, length), count) in enumerate(zip(extents, counts, strict=True))
    ]
    _, _, written, _ = pack([Span(0, [0] * (span.start + len(span.tokens)), 0, span.pages, 0) for span in spans])

    def pool(entry: Tensor) -> Tensor:
        slots = torch.full((sum(counts) * PAGE, *entry.shape), torch.nan)
        slots[written] = torch.randn(len(written), *entry.shape, generator=generator)
        return slots.to(entry)

    query = torch.randn(sum(length for _, length in extents), *sample.query.shape, generator=generator)
    query *= 2 / (sample.layer.scale * query.shape[-1] ** 0.5)  # scores with a spread of 2, whatever the scale
    return spans, query.to(sample.query), pool(sample.key), pool(sample.value)


def _check_sampling(vocab_size: int, like: Tensor) -> None:
    draws = [Draw(key_for(0, 0, 0, at), 0.8, *cut_offs) for at, cut_offs in enumerate(_CUT_OFFS * 4)]
    rows = range(len(draws))
    step = DeviceStep(
        (3 * torch.randn(len(rows), vocab_size, generator=torch.Generator().manual_seed(0))).to(like), rows
    )
    wrong = sum(token != draw(step.logits(row), draws[row]) for row, token in enumerate(step.draw(rows, draws)))
    if wrong > 1:  # rounding may turn one close draw
        raise Unfit(f"the sampling kernel differs from the reference in {wrong} of {len(rows)} draws")
