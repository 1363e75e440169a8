"""Draws tokens where the logits are, with the noise and the cut-offs of `sampling/draw.py`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv

from headrace_worker.engine.backends.cuda import kernels
from headrace_worker.engine.paged.runner import HostStep
from headrace_worker.engine.sampling.draw import COLDEST, MIXERS, REACH, Draw, Floats

_BLOCK = 2048


class DeviceStep(HostStep):
    def __init__(self, logits: Tensor, outputs: Sequence[int]) -> None:
        """`outputs` has, for each of the step's outputs, its row in `logits`."""
        self._rows = logits
        self._outputs = outputs

    def logits(self, output: int) -> Floats:
        return self._rows[self._outputs[output]].float().cpu().numpy()

    def draw(self, outputs: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        with torch.cuda.device_of(self._rows):
            logits = self._rows[[self._outputs[output] for output in outputs]]
            bests, tokens = logits.max(-1)
            if warm := [at for at, how in enumerate(draws) if how.temperature >= COLDEST and how.top_k != 1]:
                at = torch.tensor(warm, device=logits.device)
                drawn = _gumbel_argmax(logits[at].float(), bests[at].float(), [draws[at] for at in warm])
                tokens[at] = torch.where(bests[at].isfinite(), drawn, tokens[at])
            return tokens.tolist()


def _gumbel_argmax(logits: Tensor, bests: Tensor, draws: Sequence[Draw]) -> Tensor:
    count, size = logits.shape
    device = logits.device
    temperatures = logits.new_tensor([how.temperature for how in draws])
    keys = torch.tensor([(how.key & 0xFFFFFFFF, how.key >> 32) for how in draws], device=device)
    reaches = [min(-math.log(how.min_p), REACH) if how.min_p > 0 else REACH for how in draws]
    floors = bests - logits.new_tensor(reaches) * temperatures
    if cut := [at for at, how in enumerate(draws) if 0 < how.top_k < size or how.top_p < 1]:
        at = torch.tensor(cut, device=device)
        floors[at] = floors[at].maximum(_last_kept(logits[at], temperatures[at], [draws[at] for at in cut]))
    blocks = cdiv(size, _BLOCK)
    peaks, winners = logits.new_empty(count, blocks), keys.new_empty(count, blocks)
    kernels.gumbel_argmax[count, blocks](
        *(logits, keys, bests, floors, temperatures, peaks, winners),
        VOCABULARY=size,
        BLOCK=_BLOCK,
        FIRST_MIXER=MIXERS[0],
        SECOND_MIXER=MIXERS[1],
    )
    return winners.gather(1, peaks.argmax(1, keepdim=True))[:, 0]


def _last_kept(logits: Tensor, temperatures: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Each row's lowest logit that top-k and top-p keep. Equal logits stay or go together."""
    size = logits.shape[1]
    counts = [min(how.top_k, size) if how.top_k > 0 else size for how in draws]
    ranked = logits.topk(max(counts)).values
    last = torch.tensor(counts, device=logits.device)[:, None] - 1
    best, temperature = ranked[:, :1], temperatures[:, None]
    total = (((logits - best) / temperature).exp() * (logits >= ranked.gather(1, last))).sum(1, keepdim=True)
    shares = logits.new_tensor([how.top_p if how.top_p < 1 else math.inf for how in draws])[:, None]
    short = ((ranked - best) / temperature).exp().cumsum(1) < shares * total
    return ranked.gather(1, short.sum(1, keepdim=True).minimum(last))[:, 0]
