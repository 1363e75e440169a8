"""The device's sampler gives the host's tokens and logprobs."""

import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from headrace_worker.engine.backends.cuda import sampler as device_sampler
from headrace_worker.engine.backends.cuda.sampler import DeviceSampler
from headrace_worker.engine.sampling.draw import Draw, Processors, choose, key_for
from rig.gpu import DEVICE

SIZE = 4500  # two blocks, of which the last fills no byte of a mask evenly
NOTHING = Processors([], np.zeros(0, np.intp), 1.0, [], None, [])


def likeliest(row, chance, count=30):
    """Some of the best tokens, since changing others would change no draw."""
    return np.array(chance.sample(np.argsort(-row)[: 2 * count].tolist(), count))


def bias(row, chance):
    return likeliest(row, chance), np.float32([chance.uniform(-6, 3) for _ in range(30)])


def processed(**changes):
    return {"processors": NOTHING._replace(**changes)}


OPTIONS = {
    "greedy": lambda row, chance: {"temperature": chance.choice([0, 1e-6])},
    "temperature": lambda row, chance: {"temperature": chance.choice([1e-4, 0.3, 2, 100])},
    "top-k": lambda row, chance: {"top_k": chance.choice([1, 2, 3, 40, SIZE - 1, 10**12])},
    "top-p": lambda row, chance: {"top_p": chance.choice([0, 1e-9, 0.3, 0.9, 0.999])},
    "min-p": lambda row, chance: {"min_p": chance.choice([1e-4, 0.05, 0.5, 1])},
    "all cut-offs": lambda row, chance: {"top_k": chance.choice([5, 200]), "top_p": 0.7, "min_p": 0.02},
    "repetition": lambda row, chance: processed(
        repeated=likeliest(row, chance), repetition_penalty=chance.choice([0.5, 1.8])
    ),
    "penalties and a bias": lambda row, chance: processed(biases=[bias(row, chance), bias(row, chance)]),
    "banned": lambda row, chance: processed(banned=likeliest(row, chance).tolist()),
    "a grammar": lambda row, chance: processed(bitmask=chance.randbytes(4 * -(-SIZE // 32))),
    "allowed": lambda row, chance: processed(allowed=[*chance.sample(range(50, SIZE), 3), SIZE - 1]) | {"logprobs": 6},
    "logprobs": lambda row, chance: {"logprobs": chance.choice([0, 1, 5, 20])},
    "a prompt's score": lambda row, chance: {"temperature": 0, "logprobs": 2, "forced": chance.randrange(SIZE)},
    "everything": lambda row, chance: {
        "top_k": 12,
        "top_p": 0.9,
        "logprobs": 3,
        "processors": Processors(
            *(likeliest(row, chance, 200).tolist(), likeliest(row, chance), 1.3, [bias(row, chance)]),
            *(chance.randbytes(-(-SIZE // 8)), likeliest(row, chance, 3).tolist()),
        ),
    },
}


def rows_and_draws(options):
    """bfloat16 makes ties at the cut-offs common, and half the rows are all negative."""
    chance, generator = random.Random(0), torch.Generator().manual_seed(0)
    rows = (2 * torch.randn(len(options), SIZE, generator=generator)).bfloat16().float()
    rows[::2] -= 8
    rows[:, 5:50] = -torch.inf
    plain = [Draw(key_for(1, 0, 0, position), 1.0) for position in range(len(options))]
    changes = [OPTIONS[option](row.numpy(), chance) for option, row in zip(options, rows, strict=True)]
    return rows, [replace(draw, **own) for draw, own in zip(plain, changes, strict=True)]


def on_device(rows, requests):
    sampler = DeviceSampler(SIZE, DEVICE)
    return sampler.read(sampler.queue(rows.to(DEVICE), requests), requests), sampler.latest


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_gives_the_hosts_tokens_and_logprobs(option):
    rows, draws = rows_and_draws([option] * 16)
    found, _ = on_device(rows, [(output, draw, None) for output, draw in enumerate(draws)])
    for row, draw, (token, logprob) in zip(rows.numpy(), draws, found, strict=True):
        right_token, right = choose(row, draw)
        assert token == right_token and (logprob is None) == (right is None)
        if right:
            assert (logprob.token, logprob.logprob) == (token, pytest.approx(right.logprob, abs=1e-4))
            assert [value for _, value in logprob.top] == pytest.approx([value for _, value in right.top], abs=1e-4)
            # Which of equal logits make the list is open, but each token has to come with its own value.
            own = [choose(row, replace(draw, forced=it))[1].logprob for it, _ in logprob.top]
            assert [value for _, value in logprob.top] == pytest.approx(own, abs=1e-4)
            assert len(dict(logprob.top)) == len(right.top)


def test_a_draw_does_not_depend_on_the_others_and_becomes_its_rows_latest(monkeypatch):
    monkeypatch.setattr(device_sampler, "_AT_ONCE", 5)
    rows, draws = rows_and_draws(list(OPTIONS))
    alone = [on_device(row[None], [(0, draw, None)])[0][0] for row, draw in zip(rows, draws, strict=True)]
    requests = [(output, draw, 100 * output) for output, draw in enumerate(draws)][::-1]
    together, latest = on_device(rows, requests)
    assert together[::-1] == alone
    assert latest[::100][: len(draws)].tolist() == [token for token, _ in alone]


@pytest.mark.parametrize("logit", [-np.inf, np.inf, np.nan])
def test_logits_that_are_not_finite_still_give_a_token_of_the_vocabulary(logit):
    draws = [Draw(1, 0.0, logprobs=2), Draw(1, 1.0, 5, 0.5, 0.1, logprobs=2)]
    found, _ = on_device(torch.full((1, SIZE), logit), [(0, draw, None) for draw in draws])
    assert all(0 <= token < SIZE and np.isfinite(logprob.logprob) for token, logprob in found)
