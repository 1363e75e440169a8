"""Each format gives the logits that another loader gets from it, on every back end."""

import asyncio
from functools import partial

import numpy as np
import pytest

from headrace.messages import Sampling
from headrace_worker.engine.backends.parity import disagreement, parity_logits, sample_sequences
from headrace_worker.engine.interface import Generation
from headrace_worker.engine.loading.inspection.parity_check import plain_logits
from headrace_worker.engine.loading.locate import locate
from headrace_worker.engine.models.weights import ALL
from rig.formats import FORMATS, ONE_OF_EACH, fp8_blocks, lora
from rig.gpu import skip_checks
from rig.tiny import VOCAB_SIZE
from rig.tokens import Tokens

SEQUENCES = sample_sequences(VOCAB_SIZE)
# The largest difference in a logit, as a share of the logits' standard deviation. At 8 and 4 bits the kernels round
# activations, and those weights that are not on their own grid.
EXACT, KERNELS = 1e-3, {16: 5e-3, 8: 0.3, 4: 0.3}


def error_of(engine, reference):
    return disagreement(parity_logits(engine.core.runner, SEQUENCES), plain_logits(reference, SEQUENCES))


@pytest.mark.parametrize("weights", ["16bit", "auto"])
@pytest.mark.parametrize("name", FORMATS)
def test_on_the_cpu_kernels(loaded, made, name, weights):
    path, reference = made(name)
    with loaded(path, weights=weights) as engine:
        kernels = engine.figures()["path"]
        bits = next(bits for bits in KERNELS if f" {bits}-bit" in kernels)
        assert error_of(engine, reference) < KERNELS[bits]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_on_the_triton_kernels(loaded, made, monkeypatch, name):
    pytest.importorskip("triton")
    skip_checks(monkeypatch)
    monkeypatch.setattr("headrace_worker.engine.backends.cuda.graphs.can_capture", lambda _: False)
    path, reference = made(name)
    with loaded(path, device="cuda", step_tokens=32) as engine:
        assert engine.figures()["path"].startswith("native Triton")
        assert error_of(engine, reference) < EXACT


@pytest.mark.parametrize("name", FORMATS)
def test_on_the_portable_path(loaded, made, monkeypatch, name):
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: "riscv64-unknown-linux-gnu")
    path, reference = made(name)
    with loaded(path) as engine:
        assert engine.figures()["path"] == "portable"
        assert error_of(engine, reference) < EXACT


@pytest.mark.parametrize(
    "make",
    [
        partial(fp8_blocks, architecture="qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
        partial(lora, architecture="gpt2", fan_in_fan_out=True),
        partial(lora, architecture="phi3"),
    ],
    ids=["FP8 experts", "LoRA on GPT-2", "LoRA on Phi-3"],
)
def test_outside_the_llama_family(loaded, tmp_path, make):
    path, reference = make(tmp_path)
    with loaded(path) as engine:
        assert error_of(engine, reference) < EXACT


async def answer(engine, prompt, **sampling):
    generation = Generation(
        prompt, Sampling(max_tokens=12, logprobs=0, ignore_eos=True, **sampling), salt=str(sampling)
    )
    return [(it.token, it.logprob.logprob) async for it in Tokens(engine, generation)]


@pytest.mark.parametrize("name", ONE_OF_EACH)
async def test_on_the_windowed_engine(loaded, made, name):
    path, reference = made(name)
    with loaded(path, engine="windowed") as engine:
        tokens, logprobs = zip(*await answer(engine, SEQUENCES[1], temperature=0), strict=True)
    logits = plain_logits(reference, [[*SEQUENCES[1], *tokens[:-1]]])[-len(tokens) :]
    assert np.allclose(logprobs, logits.max(1) - np.logaddexp.reduce(logits, 1), atol=1e-3)


@pytest.mark.parametrize("name", ONE_OF_EACH)
async def test_a_seeded_answer_has_the_same_bits_in_any_batch(loaded, made, name):
    with loaded(made(name)[0]) as engine:
        alone, fingerprint = await answer(engine, SEQUENCES[0], seed=1), engine.card.fingerprint
    with loaded(made(name)[0], threads=2, step_tokens=19) as engine:
        others = (answer(engine, SEQUENCES[2][: 3 + seed], seed=seed) for seed in range(9))
        *_, among_others = await asyncio.gather(*others, answer(engine, SEQUENCES[0], seed=1))
        assert (among_others, engine.card.fingerprint) == (alone, fingerprint) and fingerprint


@pytest.mark.parametrize("name", FORMATS)
def test_any_rows_are_those_of_the_whole_matrix(made, cache_dir, name):
    for weight in locate(str(made(name)[0]), None, cache_dir).tensors().named.values():
        whole = weight.read(ALL)
        for rows in (slice(3, 21), slice(17, 10_000)):
            assert np.array_equal(weight.read(rows), whole[rows])


@pytest.mark.parametrize(
    ("name", "bits"),
    [("GGUF BF16", 16), ("GGUF Q8_0", 8), ("GGUF Q4_K_M", 4), ("AWQ", 4), ("GPTQ shuffled", 8), ("LoRA on AWQ", 8)],
)
def test_the_kernels_hold_as_few_bits_as_keep_the_checkpoints_weights(loaded, made, name, bits):
    with loaded(made(name)[0], weights="auto") as engine:
        assert f" {bits}-bit" in engine.figures()["path"]
