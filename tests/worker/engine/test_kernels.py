"""The CPU kernels themselves. test_architectures.py compares them with transformers."""

import random
from collections import Counter
from hashlib import sha256

import numpy as np
import pytest
import torch
from llvmlite import binding
from safetensors.torch import load_file, save_file

from headrace_worker.engine.backends.cpu.compiler import Compiled, _compile
from headrace_worker.engine.backends.cpu.forward import KernelLogits
from headrace_worker.engine.backends.cpu.kernels.ir import Code
from headrace_worker.engine.backends.cpu.kernels.linear import Ending
from headrace_worker.engine.backends.cpu.kernels.ops import Batch
from headrace_worker.engine.backends.cpu.kernels.target import targets
from headrace_worker.engine.backends.cpu.runner import CpuRunner
from headrace_worker.engine.backends.cpu.team import Program, team_for
from headrace_worker.engine.backends.cpu.weights import Axis, Packed, Projection, Rows, embedding_op
from headrace_worker.engine.backends.parity import disagreement
from headrace_worker.engine.interface import LoadError
from headrace_worker.engine.models.config import LlamaShape
from headrace_worker.engine.models.precision import Precision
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
MIXED = {"bits": 4, "four_bit": ["embed", "q_proj", "k_proj", "gate_proj", "down_proj"]}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return (
        tiny_model(tmp_path_factory.mktemp("model"), "qwen3", tie_word_embeddings=False, **SIZES) / "model.safetensors"
    )


@pytest.fixture
def logits_of(weights, cache_dir):
    def run(file=weights, *, chunk=75, bits=16, four_bit=(), threads=1, target=None):
        """`four_bit` has parts of the names of tensors that the checkpoint is to state as 4-bit."""
        files, precision = WeightFiles([file]), Precision(bits, keeps_mixture=bool(four_bit))
        files.bits = lambda name: 4 if any(part in name for part in four_bit) else 16
        model = CpuRunner(SHAPE, files, precision=precision, threads=threads, cache_dir=cache_dir, target=target)
        model.allocate(8)
        rows = []
        for start in range(0, len(TOKENS), chunk):
            tokens = TOKENS[start : start + chunk]
            logits = model.launch([Span(0, tokens, start, [5, 2, 7, 0, 3], len(tokens))])
            rows += [logits.logits(index).copy() for index in range(len(tokens))]
        return np.stack(rows)

    return run


@pytest.mark.parametrize("held", [{"bits": 16}, {"bits": 8}, {"bits": 4}, MIXED], ids=["16", "8", "4", "mixed"])
@pytest.mark.parametrize("target", targets(), ids=lambda target: target.name)
def test_the_bits_depend_on_neither_chunks_threads_nor_instruction_set(logits_of, target, held):
    expected = logits_of(**held)
    assert expected.std() > 0.1
    for chunk in (1, 2, 5, 11, 17):
        assert np.array_equal(logits_of(chunk=chunk, threads=3, target=target, **held), expected)


@pytest.mark.parametrize(("bits", "digest"), [(16, "4dffb28bcff38807"), (8, "c168c1732d4f1573")])
def test_the_bits_are_those_of_the_first_release(weights, logits_of, tmp_path, bits, digest):
    """A float product in another order passes every tolerance, yet changes an odd answer when users upgrade."""
    chance = random.Random(0)  # torch may change what a seed gives, and Python does not
    tensors = {
        name: torch.tensor([chance.random() - 0.5 for _ in range(like.numel())]).view(like.shape)
        for name, like in sorted(load_file(weights).items())
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert sha256(logits_of(tmp_path / "model.safetensors", bits=bits)).hexdigest()[:16] == digest


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_wide_product_of_many_rows_has_the_same_bits_on_every_instruction_set(tmp_path, cache_dir, bits):
    """Its sizes span several of AMX's chunks of columns and calls of rows, and end in the middle of a tile."""
    rows, width, outputs, chance = 275, 1600, 96, np.random.default_rng(0)
    matrix, source = chance.normal(size=(outputs, width)).astype(np.float32), Rows(rows, width)
    source.floats[:] = chance.normal(size=source.floats.shape)
    save_file({"layer.weight": torch.from_numpy(matrix)}, tmp_path / "layer.safetensors")
    products = []
    for target in targets():
        team, out = team_for(target, 2, cache_dir), Rows(rows, outputs)
        packed = Packed(WeightFiles([tmp_path / "layer.safetensors"]), team, Precision(bits), matrix.nbytes, width)
        weights, projection = (
            packed._matrix(Axis(width), ("layer", Axis(outputs))),
            Projection(rows, width, packed.ones),
        )
        team.run(Program(team, projection.ops(Batch.ROWS, source.at(), weights, Ending.STORE, out.at())), rows)
        products.append(out.floats[:, :outputs].copy())
    assert all(np.array_equal(it, products[0]) for it in products)
    assert error(products[0], source.floats[:, :width] @ matrix.T) < {16: 0.001, 8: 0.01, 4: 0.1}[bits]


def error(found, expected):
    return (found - expected).std() / expected.std()


def test_fewer_bits_cost_what_their_rounding_explains(logits_of):
    exact = logits_of()
    assert 0 < disagreement(logits_of(bits=8), exact) < 0.3
    assert 8 < error(logits_of(bits=4), exact) / error(logits_of(bits=8), exact) < 20  # steps are 16 times as long


@pytest.fixture
def through_4_bits(tmp_path, cache_dir):
    """Packs a matrix, and reads it back as an embedding."""

    def run(matrix):
        (rows, width), team = matrix.shape, team_for(targets()[0], 2, cache_dir)
        save_file({"table.weight": torch.from_numpy(matrix).float()}, tmp_path / "table.safetensors")
        packed = Packed(WeightFiles([tmp_path / "table.safetensors"]), team, Precision(4), matrix.nbytes, width)
        table, out = packed._matrix(Axis(width), ("table", Axis(rows))), Rows(rows, width)
        tokens = np.arange(rows, dtype=np.int32).repeat(3)
        team.run(Program(team, [embedding_op(table, out.at())]), rows, 0, 0, 0, tokens.ctypes.data)
        return out.floats[:, :width]

    return run


@pytest.mark.parametrize("levels", [16, 13, 5])
@pytest.mark.parametrize(("zeros", "allowed"), [(1, 0.01), (0.001, 1 / 16)], ids=["as GPTQ", "as Q4_K"])
def test_weights_that_have_4_bits_already_are_not_rounded_again(through_4_bits, levels, zeros, allowed):
    chance, groups = np.random.default_rng(0), (5000, 8, 1)  # more than one piece, and no whole number of strips
    steps = 10 ** chance.uniform(-5, 0, groups)
    codes = chance.integers(0, levels, (5000, 8, 32))
    codes[..., :2] = 0, levels - 1
    matrix = steps * (codes - (chance.uniform(0, levels - 1, groups) / zeros).round() * zeros)
    found = through_4_bits(matrix.reshape(5000, -1)).reshape(matrix.shape)
    assert (abs(found - matrix) / steps).max() < allowed  # a second rounding would give half a step


def test_rounding_to_4_bits_beats_an_even_split_of_the_range(through_4_bits):
    groups = np.random.default_rng(0).normal(0, 0.02, (512, 32))
    groups[:3] = [[0], [0.5], [-0.5]]
    found = through_4_bits(groups)
    assert found[:3] == pytest.approx(groups[:3], abs=1e-3)
    least, step = groups[3:].min(1, keepdims=True), np.ptp(groups[3:], 1, keepdims=True) / 15
    even = ((groups[3:] - least) / step).round() * step + least
    assert error(found[3:], groups[3:]) < 0.95 * error(even, groups[3:])


def test_4_bit_products_agree_with_16_bit_ones_on_the_same_weights(logits_of, weights, tmp_path):
    def on_a_grid(_, tensor):
        step = tensor.float().abs().max() / 7
        return (tensor / step).round() * step if tensor.dim() == 2 else tensor

    file = rewritten(weights, tmp_path, on_a_grid)
    for four_bit in (["weight"], MIXED["four_bit"]):
        assert error(logits_of(file, bits=4, four_bit=four_bit), logits_of(file)) < 0.06  # for 8-bit activations


def rewritten(weights, folder, change):
    save_file({name: change(name, tensor) for name, tensor in load_file(weights).items()}, folder / "model.safetensors")
    return folder / "model.safetensors"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_stored_type_is_read(logits_of, weights, tmp_path, dtype):
    assert (
        disagreement(logits_of(rewritten(weights, tmp_path, lambda _, tensor: tensor.to(dtype))), logits_of()) < 0.005
    )


@pytest.mark.parametrize("held", [{"bits": 16}, {"bits": 8}, {"bits": 4, "four_bit": ["weight"]}], ids=str)
def test_the_largest_possible_sum_does_not_overflow(logits_of, weights, tmp_path, held):
    """All rows are constant, so the output layer multiplies parallel vectors: each logit is the width."""

    def constant(name, tensor):
        return torch.zeros_like(tensor) if "_proj" in name else torch.ones_like(tensor)

    assert logits_of(rewritten(weights, tmp_path, constant), **held) == pytest.approx(72, rel=0.01)


@pytest.mark.parametrize(
    ("setting", "parameters", "layers", "output"),
    [
        ("auto", {16: 10}, {16: 16}, 16),
        ("auto", {8: 9, 16: 1}, {8: 8, 16: 8}, 8),
        ("auto", {4: 3, 8: 6, 16: 1}, {4: 4, 8: 8, 16: 8}, 8),
        ("4bit", {4: 7, 8: 2, 16: 1}, {4: 4, 8: 8, 16: 8}, 8),
        ("4bit", {4: 3, 8: 6, 16: 1}, {4: 4, 8: 4, 16: 4}, 8),
        ("4bit", {16: 10}, {16: 4}, 8),
        ("16bit", {4: 9, 16: 1}, {4: 16, 16: 16}, 16),
    ],
)
def test_the_setting_and_the_checkpoint_decide_each_tensors_bits(setting, parameters, layers, output):
    precision = Precision.of(setting, Counter(parameters))
    assert {stored: precision.bits_for(stored) for stored in parameters} == layers
    assert precision.bits_for(16, output=True) == output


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
    monkeypatch.setattr(Code, "effect", lambda *_: None)  # llvmlite has only the host's assembler
    machine = binding.Target.from_triple(triple).create_target_machine(opt=3, jit=True)
    code = _compile(targets()[0], machine)
    assert code[:4] == b"\x7fELF" and code[18] == 183  # EM_AARCH64
