import pytest
import torch

from headrace_worker.engine.backends.cuda import attention
from headrace_worker.engine.backends.cuda.attention import Heads
from headrace_worker.engine.backends.cuda.batch import SHORT, shape_for, shapes_up_to
from headrace_worker.engine.backends.cuda.check import TOLERANCE, attention_error
from headrace_worker.engine.backends.torch.attention import Layer
from rig.gpu import DEVICE

CASES = {
    "16-bit": (Heads(4, 1, 128, 128, Layer(0.09, 0, 0)), torch.float16),
    "a key for each head": (Heads(2, 2, 16, 16, Layer(0.25, 0, 0)), torch.float32),
    "odd group and width": (Heads(6, 2, 20, 20, Layer(0.2, 0, 0)), torch.float32),
    "a group wider than a tile": (Heads(18, 1, 8, 8, Layer(0.3, 0, 0)), torch.float32),
    "keys wider than values": (Heads(2, 1, 96, 24, Layer(0.1, 0, 0)), torch.float32),
    "short window": (Heads(2, 1, 16, 16, Layer(0.25, 7, 0)), torch.float32),
    "long window and a cap": (Heads(2, 1, 16, 16, Layer(0.25, 80, 1.5)), torch.float32),
}


@pytest.mark.parametrize("case", CASES)
def test_attention_agrees_with_the_reference(case):
    heads, dtype = CASES[case]
    assert attention_error(heads, dtype, DEVICE) < TOLERANCE[dtype]


def test_a_context_of_more_segments_than_splits(monkeypatch):
    monkeypatch.setattr(attention.kernels, "SEGMENT", type(attention.kernels.SEGMENT)(64))
    monkeypatch.setattr(attention, "_MOST_SPLITS", 2)
    assert attention_error(Heads(2, 1, 32, 16, Layer(0.25, 0, 0)), torch.float32, DEVICE) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("most", [1, 24, 300, 2048, 5000])
def test_every_step_has_a_captured_shape_with_room_for_it(most):
    captured = set(shapes_up_to(most))
    for tokens in {*range(1, most + 1, 7), most}:
        for short in {0, 1, 16, 17, 128, 129, 513, tokens - SHORT - 1, tokens}:
            if short == tokens or 0 <= short < tokens - SHORT:
                for outputs in {0, 1, min(17, tokens), min(257, tokens), short, tokens}:
                    shape = shape_for(short, tokens - short, outputs)
                    assert shape in captured
                    assert shape.tokens >= tokens and shape.outputs >= max(short, outputs)
                    assert (shape.has_short or not short) and (shape.has_long or short == tokens)


def test_the_default_step_takes_a_bounded_set_of_graphs():
    assert len(shapes_up_to(2048)) < 100
