"""GGUF files against llama.cpp itself, and those that must be refused."""

import json

import httpx
import numpy as np
import pytest
from transformers import AutoTokenizer

from headrace.tokenizer import Tokenizer
from headrace_worker.engine.backends.parity import disagreement, parity_logits, sample_sequences
from headrace_worker.engine.interface import LoadError
from headrace_worker.engine.loading.inspection.reading import inspect_model
from headrace_worker.engine.loading.locate import locate
from headrace_worker.engine.loading.model_info import InspectionRequest
from rig.formats import gguf_file, gguf_source
from rig.gguf import llama_cpp, run_llama_cpp, write_gguf
from rig.stack import MODEL, Gateway, Stack, flags, free_port
from rig.tiny import VOCAB_SIZE

SEQUENCES = sample_sequences(VOCAB_SIZE)
TOKENS = SEQUENCES[0]
TEXT = "Hello, y'all!  It's 12345.67 °C\n\n\tin Cửa Việt 🚀 and 東京; def f(x):\r\n    return x**2 <|im_end|> WE'LL"


def llama_cpp_logprobs(file, ends):
    port = free_port()
    settings = {"model": file, "host": "127.0.0.1", "port": port, "threads": 1, "ctx_size": 256, "parallel": 1}
    with Stack(file.parent) as stack, httpx.Client(timeout=60, trust_env=False) as http:
        command = [str(llama_cpp("llama-server")), *flags(settings | {"warmup": False})]
        url, rows = stack.run("llama", command, f"http://127.0.0.1:{port}", Gateway).ready().url, []
        for end in ends:
            # The grammar keeps it from a token that is half a character, for which it reports nothing.
            body = {"prompt": TOKENS[:end], "n_predict": 1, "n_probs": VOCAB_SIZE + 1, "grammar": 'root ::= "a"'}
            (first,) = http.post(f"{url}/completion", json=body).json()["completion_probabilities"]
            rows.append([it["logprob"] for it in sorted(first["top_logprobs"], key=lambda it: it["id"])])
    return np.array(rows)


_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
CASES = {
    **{
        kind: {"kind": kind}
        for kind in [
            "F16",
            "BF16",
            "Q8_0",
            "Q4_0",
            "Q4_1",
            "Q5_0",
            "Q5_1",
            "Q2_K",
            "Q3_K_M",
            "Q4_K_M",
            "Q5_K_M",
            "Q6_K",
            "IQ4_XS",
        ]
    },
    "qwen2": {"architecture": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"architecture": "qwen3", "head_dim": 32},
    "Llama 3's frequencies": {"extra": {"rope_freqs.weight": np.linspace(1, 8, 32, dtype=np.float32)}},
    "linear RoPE": {"facts": {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 2.0}},
    "YaRN": {"facts": {f"llama.{key}": value for key, value in _YARN.items()}},
}


@pytest.mark.parametrize("case", CASES)
def test_logits_agree_with_llama_cpp(loaded, tmp_path, case):
    file, ends = gguf_file(tmp_path, **{"kind": "F16"} | CASES[case]), [2, 17, len(TOKENS)]
    with loaded(file, weights="16bit") as engine:
        logits = parity_logits(engine.core.runner, SEQUENCES)[[end - 1 for end in ends]]
    error = disagreement(logits - np.logaddexp.reduce(logits, 1)[:, None], llama_cpp_logprobs(file, ends))
    assert error < (0.2 if "Q" in case else 0.04)  # for a quantized file, llama.cpp rounds activations to 8 bits


def tokenizer_of(file):
    folder = str(locate(str(file), None, file.parent).folder)
    request = InspectionRequest(folder=folder, passes=(), trust_remote_code=False, cache_dir=folder)
    return Tokenizer(inspect_model(request).vocabulary)


@pytest.fixture(scope="module")
def real_vocabulary(tmp_path_factory):
    """SmolLM2's tokenizer and template, on tiny weights."""
    folder, real = tmp_path_factory.mktemp("vocabulary"), AutoTokenizer.from_pretrained(MODEL)
    real.save_pretrained(gguf_source(folder, "qwen2", vocab_size=len(real), tie_word_embeddings=True))
    return folder, real


@pytest.mark.parametrize("splitting", ["smollm", "llama-bpe", "qwen2", "tekken", "gpt-2"])
def test_tokens_and_template_are_the_files_own(real_vocabulary, tmp_path, splitting):
    folder, real = real_vocabulary
    file = write_gguf(folder, tmp_path / "model.gguf", {"tokenizer.ggml.pre": splitting})
    (tmp_path / "text").write_bytes(TEXT.encode())
    theirs = run_llama_cpp("llama-tokenize", "--model", file, "--file", tmp_path / "text", "--ids", "--log-disable")
    ours = tokenizer_of(file)
    assert ours.encode(TEXT) == json.loads(theirs)
    assert ours.vocabulary.chat_template == real.chat_template


def test_a_split_file_is_found_from_any_part_and_a_missing_part_is_named(loaded, made, tmp_path):
    whole = made("GGUF Q4_K_M")[0]
    run_llama_cpp("llama-gguf-split", "--split", "--split-max-tensors", 5, whole, tmp_path / "tiny")
    first, second, last = sorted(tmp_path.glob("*.gguf"))
    with loaded(whole) as one, loaded(second) as split:
        assert np.array_equal(parity_logits(one.core.runner, SEQUENCES), parity_logits(split.core.runner, SEQUENCES))
    last.unlink()
    with pytest.raises(LoadError, match=f"{last.name} is missing"):
        locate(str(first), None, tmp_path)
    with pytest.raises(LoadError, match="one of 3 parts"):
        locate(str(first.rename(tmp_path / "renamed.gguf")), None, tmp_path)


@pytest.mark.parametrize(
    ("facts", "extra", "words"),
    [
        ({"general.architecture": "mamba"}, {}, "its architecture is mamba"),
        ({"general.type": "adapter"}, {}, "of the type adapter"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count = 8"),
        ({"llama.rope.dimension_count": 16}, {}, "llama.rope.dimension_count = 16"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer novel"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "blk.0.attn_sinks.weight"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, facts, extra, words):
    file = write_gguf(gguf_source(tmp_path), tmp_path / "model.gguf", facts, extra)
    with pytest.raises(LoadError, match=words):
        locate(str(file), None, tmp_path, with_weights=False)


@pytest.mark.parametrize(("kept", "words"), [(2, "not a GGUF file"), (300, "is damaged"), (-100, "is cut short")])
def test_a_partial_download_is_refused(made, tmp_path, kept, words):
    (file := tmp_path / "model.gguf").write_bytes(made("GGUF Q8_0")[0].read_bytes()[:kept])
    with pytest.raises(LoadError, match=words):
        locate(str(file), None, tmp_path)
