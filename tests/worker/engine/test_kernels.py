"""The CPU kernels themselves. test_architectures.py compares them with transformers."""

import random

import numpy as np
import pytest
import torch
from llvmlite import binding
from safetensors.torch import load_file, save_file

from headrace_worker.engine.backends.cpu.compiler import Compiled, _compile
from headrace_worker.engine.backends.cpu.forward import KernelLogits
from headrace_worker.engine.backends.cpu.kernels.ir import Code
from headrace_worker.engine.backends.cpu.kernels.target import targets
from headrace_worker.engine.backends.cpu.runner import CpuRunner
from headrace_worker.engine.backends.cpu.team import team_for
from headrace_worker.engine.backends.parity import disagreement
from headrace_worker.engine.interface import LoadError
from headrace_worker.engine.models.config import LlamaShape
from headrace_worker.engine.models.weights import WeightFiles
from headrace_worker.engine.paged.runner import Span
from headrace_worker.engine.sampling.draw import Draw, draw, key_for
from rig.tiny import VOCAB_SIZE, tiny_model

SIZES = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "head_dim": 40,
}
SHAPE = LlamaShape(
    hidden=72,
    intermediate=100,
    heads=7,
    kv_heads=1,
    head_dim=40,
    vocab_size=VOCAB_SIZE,
    norm_eps=1e-6,
    windows=(0, 21),
    inv_freq=tuple(10_000 ** (-at / 20) for at in range(20)),
)
TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=75)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return (
        tiny_model(tmp_path_factory.mktemp("model"), "qwen3", tie_word_embeddings=False, **SIZES) / "model.safetensors"
    )


@pytest.fixture
def logits_of(weights, cache_dir):
    def run(file=weights, *, chunk=75, eight_bit=False, threads=1, target=None):
        model = CpuRunner(
            SHAPE, WeightFiles([file]), eight_bit=eight_bit, threads=threads, cache_dir=cache_dir, target=target
        )
        model.allocate(8)
        rows = []
        for start in range(0, len(TOKENS), chunk):
            tokens = TOKENS[start : start + chunk]
            logits = model.launch([Span(0, tokens, start, [5, 2, 7, 0, 3], len(tokens))])
            rows += [logits.logits(index).copy() for index in range(len(tokens))]
        return np.stack(rows)

    return run


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("target", targets(), ids=lambda target: target.name)
def test_the_bits_depend_on_neither_chunks_threads_nor_instruction_set(logits_of, target, eight_bit):
    expected = logits_of(eight_bit=eight_bit)
    assert expected.std() > 0.1
    for chunk in (1, 2, 5, 11, 17):
        assert np.array_equal(logits_of(chunk=chunk, eight_bit=eight_bit, threads=3, target=target), expected)


def test_8_bit_weights_are_close(logits_of):
    assert 0 < disagreement(logits_of(eight_bit=True), logits_of()) < 0.3


def rewritten(weights, folder, change):
    save_file({name: change(name, tensor) for name, tensor in load_file(weights).items()}, folder / "model.safetensors")
    return folder / "model.safetensors"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_stored_type_is_read(logits_of, weights, tmp_path, dtype):
    assert (
        disagreement(logits_of(rewritten(weights, tmp_path, lambda _, tensor: tensor.to(dtype))), logits_of()) < 0.005
    )


@pytest.mark.parametrize("eight_bit", [False, True])
def test_the_largest_possible_sum_does_not_overflow(logits_of, weights, tmp_path, eight_bit):
    """All rows are constant, so the output layer multiplies parallel vectors: each logit is the width."""

    def constant(name, tensor):
        return torch.zeros_like(tensor) if "_proj" in name else torch.ones_like(tensor)

    assert logits_of(rewritten(weights, tmp_path, constant), eight_bit=eight_bit) == pytest.approx(72, rel=0.01)


def test_a_file_that_is_cut_short_is_named(logits_of, weights, tmp_path):
    (tmp_path / "short.safetensors").write_bytes(weights.read_bytes()[:-1000])
    with pytest.raises(LoadError, match=r"short\.safetensors is cut short"):
        logits_of(tmp_path / "short.safetensors")


def test_the_draw_is_the_reference_draw(cache_dir):
    chance, rows, size = np.random.default_rng(0), 600, 1000
    logits = KernelLogits(team_for(targets()[0], 2, cache_dir), rows, size, 1024)
    logits.buffer.floats[:] = -np.inf
    draws = []
    for row in range(rows):
        values = chance.normal(0, chance.choice([0.1, 3, 12]), size)
        logits.logits(row)[:] = values.round() if row % 5 == 0 else values  # with ties
        settings = ([0, 0.05, 0.7, 2], [0, 0, 1, 8], [1, 1, 0.9, 0.2], [0, 0, 0.3])
        draws.append(Draw(key_for(row, 0, 0, 0), *(chance.choice(values).item() for values in settings)))
    assert logits.draw(range(rows), draws) == [draw(logits.logits(row), how) for row, how in enumerate(draws)]


def test_compiled_kernels_are_kept_and_a_damaged_file_is_replaced(tmp_path, caplog):
    caplog.set_level("INFO")
    Compiled(targets()[-1], tmp_path)
    [kept] = (tmp_path / "kernels").iterdir()
    Compiled(targets()[-1], tmp_path)
    assert caplog.text.count("compiling") == 1
    whole = kept.read_bytes()
    kept.write_bytes(whole[:100])
    assert Compiled(targets()[-1], tmp_path).address("lead")
    assert kept.read_bytes() == whole


def test_the_kernels_compile_for_arm(monkeypatch):
    triple = "aarch64-unknown-linux-gnu"
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    monkeypatch.setattr(binding, "get_process_triple", lambda: triple)
    monkeypatch.setattr(Code, "assembly", lambda *_: None)  # llvmlite has only the host's assembler
    machine = binding.Target.from_triple(triple).create_target_machine(opt=3, jit=True)
    code = _compile(targets()[0], machine)
    assert code[:4] == b"\x7fELF" and code[18] == 183  # EM_AARCH64
