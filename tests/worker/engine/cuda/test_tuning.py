"""The choice of a method for each matrix product. The times are made up, since the interpreter's mean nothing."""

from contextlib import nullcontext

import pytest
import torch
from triton.runtime.errors import OutOfResources

from headrace_worker.engine.backends.cuda import graphs, linear, load
from headrace_worker.engine.backends.cuda.linear import PLAIN, TILES, Linear, Tile, candidates, fastest, multiply
from rig.gpu import DEVICE

SLOW, QUICK, INEXACT, TOO_LARGE = (Tile(16, 32, 64, 4, stages) for stages in (2, 3, 4, 5))
SECONDS = {SLOW: 4, QUICK: 3, INEXACT: 2, TOO_LARGE: 1}


def numbers(*shape):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, torch.float16)


@pytest.fixture
def timed(monkeypatch):
    """The methods that were timed. INEXACT gets one number wrong in its last bit, and TOO_LARGE does not fit."""
    launched, timed = [], []

    def fake(inputs, weights, method, outputs=None):
        launched.append(method)
        if method == TOO_LARGE:
            raise OutOfResources(200_000, 100_000, "shared memory")
        outputs = multiply(inputs, weights, PLAIN, outputs)
        outputs.view(torch.int16)[0, 0] ^= method == INEXACT
        return outputs

    def seconds_of(work):
        work()
        timed.append(launched[-1])
        return SECONDS[launched[-1]]

    monkeypatch.setattr(linear, "multiply", fake)
    monkeypatch.setattr(linear, "_MOST_TRIALS", 1)
    monkeypatch.setattr(graphs, "seconds_of", seconds_of)
    monkeypatch.setattr(load, "candidates", lambda rows, weights: list(SECONDS))
    return timed


def test_the_fastest_method_that_fits_and_has_the_plain_bits_wins(timed):
    alike = [Linear(numbers(64, 64))]
    assert fastest(8, alike, list(SECONDS)) == QUICK
    assert fastest(8, alike, [INEXACT, TOO_LARGE]) == PLAIN


def test_a_cached_choice_is_not_timed_again_but_has_to_keep_its_bits(timed, tmp_path, monkeypatch):
    products = {"kind": (8, [Linear(numbers(64, 64))])}
    assert load.tune(products, "one GPU", tmp_path) == load.tune(products, "one GPU", tmp_path) == {"kind": QUICK}
    assert timed == [SLOW, QUICK]
    load.tune(products, "another GPU", tmp_path)
    assert timed == [SLOW, QUICK] * 2
    monkeypatch.setitem(globals(), "INEXACT", QUICK)
    assert load.tune(products, "one GPU", tmp_path) == {"kind": PLAIN}


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_every_method_computes_the_product(gated, monkeypatch):
    if DEVICE.type != "cuda":
        monkeypatch.setattr(linear, "_depth_unsplit", nullcontext)  # a CPU's torch cannot be told of cuBLASLt
    inputs, weights = numbers(150, 512), Linear(numbers(256, 512), numbers(256), gated)
    expected = inputs.float() @ weights.weight.float().T + weights.bias
    if gated:
        expected = torch.nn.functional.silu(expected[:, ::2]) * expected[:, 1::2]
    for method in [None, PLAIN, *TILES]:
        try:
            found = multiply(inputs, weights, method)
        except OutOfResources:  # on a GPU with less shared memory than Hopper
            continue
        torch.testing.assert_close(found.float(), expected, rtol=2e-3, atol=1e-3, msg=str(method))


def test_only_tiles_that_divide_the_matrix_are_tried():
    tiles = list(filter(None, candidates(1, Linear(numbers(960, 576)))))
    assert tiles and all(960 % tile.columns == 576 % tile.depth == 0 for tile in tiles)
