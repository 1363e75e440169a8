"""The two forward passes against transformers, launched plainly and replayed as graphs."""

import numpy as np
import pytest
import torch

from headrace_worker.engine.backends.cuda import batch
from headrace_worker.engine.backends.cuda.decoder import Decoder
from headrace_worker.engine.backends.cuda.llama import Llama
from headrace_worker.engine.backends.cuda.runner import CHECK_TOKENS, CudaRunner
from headrace_worker.engine.backends.cuda.weights import CheckpointTensors, Weights
from headrace_worker.engine.backends.parity import disagreement, parity_logits, sample_sequences
from headrace_worker.engine.backends.torch.runner import TorchRunner
from headrace_worker.engine.loading.inspection.family import llama_shape
from headrace_worker.engine.loading.inspection.parity_check import plain_logits
from headrace_worker.engine.paged.runner import EMBEDDED, Span
from headrace_worker.engine.sampling.draw import Draw
from rig.architectures import KERNELS
from rig.gpu import DEVICE
from rig.tiny import SMALLEST, VOCAB_SIZE, tiny_decoder, tiny_model

TOLERANCE = 1e-3  # of the logits' standard deviation
SEQUENCES = sample_sequences(VOCAB_SIZE)
TOKENS = SEQUENCES[0]


def runner_of(model):
    runner = CudaRunner(model, step_tokens=32)
    runner.allocate(0)
    return runner


def native(folder, architecture="llama", **config):
    """A runner on a saved checkpoint, and the same model in transformers."""
    reference = tiny_decoder(architecture, **config)
    tensors = CheckpointTensors([tiny_model(folder, architecture, **config) / "model.safetensors"])
    shape = llama_shape(reference.config)
    return runner_of(Llama(shape, Weights(shape, tensors, torch.float32, DEVICE), 512, CHECK_TOKENS)), reference


def decoder(folder, architecture="llama", **config):
    portable = TorchRunner(tiny_decoder(architecture, **config).to(DEVICE))
    return runner_of(Decoder(portable, 512, CHECK_TOKENS, True)), tiny_decoder(architecture, **config)


either_pass = pytest.mark.parametrize("make", [native, decoder])


@pytest.mark.parametrize("case", KERNELS)
def test_the_native_pass_agrees_with_transformers(tmp_path, case):
    architecture, config = KERNELS[case]
    runner, reference = native(tmp_path, architecture, **config)
    assert disagreement(parity_logits(runner, SEQUENCES), plain_logits(reference, SEQUENCES)) < TOLERANCE


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("gemma2", {"head_dim": 16, "sliding_window": 13, "attn_logit_softcapping": 1.0}), ("phi3", SMALLEST)],
)
def test_another_decoder_agrees_with_transformers(tmp_path, architecture, config):
    runner, reference = decoder(tmp_path, architecture, **config)
    assert disagreement(parity_logits(runner, SEQUENCES), plain_logits(reference, SEQUENCES)) < TOLERANCE


@either_pass
def test_graphs_that_were_captured_on_padding_replay_every_kind_of_step(tmp_path, monkeypatch, make):
    runner, _ = make(tmp_path, **SMALLEST)
    expected = parity_logits(runner, SEQUENCES)
    runner.capture()
    assert runner.name.endswith("with CUDA graphs")
    monkeypatch.setattr(runner.model, "forward", None)  # from here on, none of its Python may run
    for pool in runner.model.attention.pools:
        pool.fill_(torch.nan)
    assert np.array_equal(parity_logits(runner, SEQUENCES), expected)


@pytest.mark.parametrize(
    "read",
    [lambda it: it.sum().item(), lambda it: it.tolist(), lambda it: it[it > 0], lambda it: bool(it.any())],
    ids=["item", "tolist", "mask", "bool"],
)
def test_a_pass_that_reads_on_the_host_gets_no_graphs_and_still_runs(tmp_path, monkeypatch, read):
    runner, reference = native(tmp_path, **SMALLEST)
    forward = runner.model.forward
    monkeypatch.setattr(runner.model, "forward", lambda inputs, logits: (read(inputs.tokens), forward(inputs, logits)))
    runner.capture()
    assert "could not be captured" in runner.fallback_reason and "graphs" not in runner.name
    found = runner.launch([Span(0, TOKENS[:3], 0, [0], 1)]).logits(0)
    assert disagreement(found, plain_logits(reference, [TOKENS[:3]])[-1]) < TOLERANCE


@either_pass
def test_given_embeddings_take_the_place_of_tokens(tmp_path, make):
    runner, reference = make(tmp_path, **SMALLEST)
    runner.capture()
    table = reference.get_input_embeddings().weight.detach().numpy()
    long, short = TOKENS[:20], TOKENS[20:24]  # the short span's tokens go first on the device
    spans = [
        Span(0, [*long[:5], *[EMBEDDED] * 9, *long[14:]], 0, [0, 1], 1, embeddings=list(table[long[5:14]])),
        Span(1, [EMBEDDED, *short[1:]], 0, [2], 1, embeddings=[table[short[0]]]),
    ]
    step, expected = runner.launch(spans), plain_logits(reference, [long, short])[[19, 23]]
    assert disagreement(np.stack([step.logits(0), step.logits(1)]), expected) < TOLERANCE


def test_a_pending_token_is_the_one_that_its_row_drew(tmp_path):
    runner, reference = native(tmp_path, **SMALLEST)
    runner.capture()
    first = runner.launch([Span(row, TOKENS[:3], 0, [row], 1) for row in (0, 1)])
    first.sample([(0, Draw(forced=70), 0), (1, Draw(forced=80), 1)])
    second = runner.launch([Span(row, [0], 3, [row], 1, pending=True) for row in (1, 0)])
    assert first.collect() == [(70, None), (80, None)]
    expected = plain_logits(reference, [[*TOKENS[:3], 80], [*TOKENS[:3], 70]])[[3, 7]]
    assert disagreement(np.stack([second.logits(0), second.logits(1)]), expected) < TOLERANCE


def test_pages_that_were_copied_or_moved_give_the_same_bits(tmp_path):
    (sender, _), (receiver, _) = native(tmp_path), native(tmp_path)

    def next_logits(runner, pages):
        return runner.launch([Span(0, TOKENS[20:21], 20, pages, 1)]).logits(0).copy()

    sender.launch([Span(0, TOKENS[:20], 0, [3, 1], 0)])
    sender.copy_page(1, 7)
    for layers in (range(1), range(1, 2)):
        receiver.import_pages([5, 2], layers, bytes(sender.export_pages([3, 1], layers)))
    expected = next_logits(sender, [3, 1])
    assert np.array_equal(next_logits(sender, [3, 7]), expected)
    assert np.array_equal(next_logits(receiver, [5, 2]), expected)


def test_page_tables_that_outgrow_their_room_are_captured_again(tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "_TABLE_ENTRIES", 4)
    runner, reference = native(tmp_path, **SMALLEST)
    runner.capture()
    assert disagreement(parity_logits(runner, SEQUENCES), plain_logits(reference, SEQUENCES)) < TOLERANCE
    assert runner.name.endswith("with CUDA graphs")
