"""The CUDA path, in Triton's interpreter where there is no GPU. That covers all of it but capturing graphs."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from headrace_worker.engine.backends.parity import PAGES, disagreement, parity_logits, sample_sequences
from headrace_worker.engine.backends.torch.attention import Layer
from headrace_worker.engine.backends.torch.runner import LayerSample, TorchRunner
from headrace_worker.engine.loading.factory import with_kernels
from headrace_worker.engine.loading.inspection.parity_check import plain_logits
from headrace_worker.engine.paged.runner import Span
from headrace_worker.engine.sampling.draw import Draw, draw, key_for
from rig.tiny import VOCAB_SIZE, tiny_decoder

pytest.importorskip("triton")

from headrace_worker.engine.backends.cuda import attention, sampling
from headrace_worker.engine.backends.cuda import runner as cuda_runner
from headrace_worker.engine.backends.cuda.runner import CudaRunner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _few_splits(monkeypatch):
    """The interpreter runs one program at a time. Four splits still leave some empty."""
    monkeypatch.setattr(attention, "_MOST_SPLITS", 4)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key", "value", "layer", "dtype"),
    [
        pytest.param(4, 1, 128, 128, Layer(0.09, 0, 0), torch.float16, id="16-bit"),
        pytest.param(2, 2, 16, 16, Layer(0.25, 0, 0), torch.float32, id="a key for each head"),
        pytest.param(6, 2, 20, 20, Layer(0.2, 0, 0), torch.float32, id="odd group and width"),
        pytest.param(18, 1, 8, 8, Layer(0.3, 0, 0), torch.float32, id="a group wider than a tile"),
        pytest.param(2, 1, 192, 24, Layer(0.1, 0, 0), torch.float32, id="keys wider than values"),
        pytest.param(2, 1, 16, 16, Layer(0.25, 7, 0), torch.float32, id="short window"),
        pytest.param(2, 1, 16, 16, Layer(0.25, 80, 1.5), torch.float32, id="long window and a cap"),
    ],
)
def test_attention_agrees_with_the_reference(heads, kv_heads, key, value, layer, dtype):
    shapes = ((heads, key), (kv_heads, key), (kv_heads, value))
    sample = LayerSample(*(torch.empty(shape, dtype=dtype, device=DEVICE) for shape in shapes), layer)
    assert cuda_runner.attention_error(sample) < cuda_runner.TOLERANCE[dtype]


def test_draws_on_the_device_are_the_hosts():
    chance = random.Random(0)
    draws = [
        Draw(
            key_for(1, 0, 0, position),
            chance.choice([0, 0.3, 1, 2]),
            chance.choice([0, 0, 1, 3, 40, 10**6]),
            chance.choice([1, 1, 0.9, 0.3, 0]),
            chance.choice([0, 0, 0.05, 1]),
        )
        for position in range(120)
    ]
    # bfloat16 makes ties at the cut-offs common.
    rows = (2 * torch.randn(len(draws), 2500, generator=torch.Generator().manual_seed(0))).bfloat16()
    rows[:, 5:50] = -torch.inf
    outputs = range(len(draws))[::-1]
    expected = [draw(rows[row].float().numpy(), how) for row, how in zip(outputs, draws, strict=True)]
    assert sampling.DeviceStep(rows.to(DEVICE), outputs).draw(range(len(draws)), draws) == expected


def test_a_model_on_the_kernels_agrees_with_transformers():
    decoder = tiny_decoder("mistral", sliding_window=20, num_key_value_heads=1)
    sequences = sample_sequences(VOCAB_SIZE)
    expected = plain_logits(decoder, sequences)
    model = with_kernels(TorchRunner(decoder.to(DEVICE)))
    assert isinstance(model, CudaRunner)
    model.allocate(PAGES)
    assert disagreement(parity_logits(model, sequences), expected) < 1e-3


def test_a_padded_step_returns_the_rows_asked_for_and_harms_no_page():
    decoder = tiny_decoder(num_key_value_heads=1)
    tokens = sample_sequences(VOCAB_SIZE)[0][:6]
    expected = plain_logits(decoder, [tokens])
    model = CudaRunner(TorchRunner(decoder.to(DEVICE)))
    model.allocate(PAGES)
    pages = (0, PAGES - 1)
    first = model.launch([Span(page, tokens[:3], 0, [page], 1) for page in pages])  # six tokens, padded to eight
    assert disagreement(np.stack([first.logits(0), first.logits(1)]), expected[[2, 2]]) < 1e-3
    second = model.launch([Span(page, tokens[3:], 3, [page], 1) for page in pages])
    assert disagreement(np.stack([second.logits(0), second.logits(1)]), expected[[5, 5]]) < 1e-3


def _one_position_early(spans, offsets, tile_tokens, cut=attention.cut):
    return cut([Span(0, span.tokens, max(span.start - 1, 0), span.pages, 0) for span in spans], offsets, tile_tokens)


@pytest.mark.parametrize(
    ("module", "name", "wrong", "reason"),
    [
        pytest.param(attention, "cut", _one_position_early, "attention kernel differs", id="attention"),
        pytest.param(sampling, "MIXERS", (3, 5), "sampling kernel differs", id="sampling"),
    ],
)
def test_a_kernel_that_disagrees_leaves_the_portable_path(monkeypatch, caplog, module, name, wrong, reason):
    monkeypatch.setattr(module, name, wrong)
    portable = TorchRunner(tiny_decoder(num_key_value_heads=1).to(DEVICE))
    assert with_kernels(portable) is portable
    assert reason in caplog.text


_COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from headrace_worker.engine.backends.cuda import kernels

def build(kernel, types, **constants):
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    compiled = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", 80, 32), {"num_stages": 2})
    assert compiled.asm["cubin"] and compiled.metadata.shared <= 99 * 1024  # the least among GPUs with bfloat16

layer = dict(HEADS=32, KV_HEADS=8, KEY=128, VALUE=128, KEY_LANES=128, VALUE_LANES=128, PAGE=16, TILE_HEADS=4, BLOCK=64)
for parts, variant in (
    ("*bf16 *bf16", dict(WINDOW=0, CAPPED=False, ROWS=64, SPLITS=1)),
    ("*fp32 *fp32", dict(WINDOW=4096, CAPPED=True, ROWS=16, SPLITS=16)),
):
    build(kernels.attend, f"*bf16 *bf16 *bf16 {parts} *i64 *i64 fp32 fp32", **layer, **variant)
build(kernels.join, "*fp32 *fp32 *bf16", VALUE=128, VALUE_LANES=128, SPLITS=16)
build(
    kernels.gumbel_argmax,
    "*fp32 *i64 *fp32 *fp32 *fp32 *fp32 *i64",
    VOCABULARY=151936, BLOCK=2048, FIRST_MIXER=0x7FEB352D, SECOND_MIXER=0x846CA68B,
)
"""


def test_the_kernels_compile_for_a_gpu():
    """The interpreter has no bfloat16, and accepts Python that the compiler does not."""
    env = os.environ | {"TRITON_INTERPRET": "0"}
    child = subprocess.run([sys.executable, "-c", _COMPILE], env=env, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
