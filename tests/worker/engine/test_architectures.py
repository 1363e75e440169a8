"""Each architecture takes the path that it should, and agrees there with plain transformers in float32."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from headrace.messages import Sampling
from headrace_worker.engine.backends.parity import disagreement, sample_sequences
from headrace_worker.engine.interface import Generation
from headrace_worker.engine.loading.inspection.parity_check import plain_logits
from rig.architectures import EXPERTS, KERNELS, LONGROPE, ODD, WINDOW
from rig.stack import MODEL
from rig.tiny import VOCAB_SIZE, tiny_decoder, tiny_model
from rig.tokens import Tokens

TOLERANCE = {"kernels": 0.02, "portable": 0.001}  # of the logits' standard deviation


PORTABLE = {
    "llama with gelu": ("llama", {"hidden_act": "gelu", **ODD}),
    "gemma2": ("gemma2", {"head_dim": 16, "sliding_window": 13, "attn_logit_softcapping": 1.0}),
    "gpt2": ("gpt2", {}),
    "gpt-neox": ("gpt_neox", {}),
    "phi3": ("phi3", {}),
    "qwen3 with experts": ("qwen3_moe", EXPERTS),
}
# With the words that the log must have. The window is longer than any test sequence: only shrinking it shows the fault.
WINDOWED = {
    "bloom": ("bloom", {}, "attention interface"),
    "a convolution layer": ("lfm2", {"num_hidden_layers": 4, "full_attn_idxs": [0, 1, 2]}, "logits differ"),
    "a window only in the mask": ("qwen2_moe", {**EXPERTS, **WINDOW, "sliding_window": 400}, "logits differ"),
    "longrope": ("phi3", {**LONGROPE, "original_max_position_embeddings": 256}, "longrope"),
    "recurrent": ("rwkv", {"attention_hidden_size": 64, "rescale_every": 0}, "only prompts of equal length"),
}


async def error_of(engine, reference) -> float:
    """Over prompts and decodes in one batch. Logprobs stand in for logits, from which they differ by a constant."""
    prompts = sample_sequences(VOCAB_SIZE)
    sampling = Sampling(max_tokens=8, ignore_eos=True, logprobs=VOCAB_SIZE, prompt_logprobs=True)
    found, sequences = [], []
    for prompt, running in [(prompt, Tokens(engine, Generation(prompt, sampling))) for prompt in prompts]:
        deltas = [delta async for delta in running]
        found += [*deltas[0].prompt_logprobs, *(delta.logprob for delta in deltas)]
        sequences.append(prompt + [delta.token for delta in deltas[:-1]])
    rows = np.array([[value for _, value in sorted(entry.top)] for entry in found])
    expected = plain_logits(reference, sequences)
    return disagreement(rows - rows.mean(1, keepdims=True), expected - expected.mean(1, keepdims=True))


@pytest.mark.parametrize("case", KERNELS)
async def test_the_llama_family_runs_on_the_cpu_kernels(loaded, tmp_path, case):
    architecture, config = KERNELS[case]
    with loaded(tiny_model(tmp_path, architecture, **config), step_tokens=32) as engine:
        assert engine.card.fingerprint
        assert await error_of(engine, tiny_decoder(architecture, **config)) < TOLERANCE["kernels"]


@pytest.mark.parametrize("case", PORTABLE)
async def test_other_decoders_run_on_the_portable_path(loaded, tmp_path, case):
    architecture, config = PORTABLE[case]
    with loaded(tiny_model(tmp_path, architecture, **config), step_tokens=32) as engine:
        assert engine.figures()["path"] == "portable"
        assert await error_of(engine, tiny_decoder(architecture, **config)) < TOLERANCE["portable"]


@pytest.mark.parametrize("case", WINDOWED)
async def test_the_rest_fall_back_and_say_why(loaded, tmp_path, caplog, case):
    architecture, config, reason = WINDOWED[case]
    with loaded(tiny_model(tmp_path, architecture, **config)) as engine:
        assert engine.card.engine == "windowed"
        assert reason in caplog.text
        assert await error_of(engine, tiny_decoder(architecture, **config)) < TOLERANCE["portable"]


async def test_the_real_model_says_what_transformers_says(loaded):
    questions = ["What is the capital of France?", "Write one line of Python that reverses a list."]
    with loaded(MODEL, kv_cache_mb=16) as engine:
        assert engine.card.fingerprint
        prompts = [engine.tokenizer.encode_instruction(question) for question in questions]
        running = [Tokens(engine, Generation(prompt, Sampling(max_tokens=24, temperature=0))) for prompt in prompts]
        answers = [[delta.token async for delta in deltas] for deltas in running]
    source = {"revision": engine.card.revision, "local_files_only": True}
    tokenizer = AutoTokenizer.from_pretrained(MODEL, **source)
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **source)
    for question, prompt, answer in zip(questions, prompts, answers, strict=True):
        chat = [{"role": "user", "content": question}]
        assert prompt == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert answer == plain_logits(reference, [prompt + answer])[len(prompt) - 1 : -1].argmax(-1).tolist()
