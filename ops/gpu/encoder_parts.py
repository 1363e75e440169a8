"""The parts of gpu_check.py for the encoder that embeds and reranks."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from subject import DEVICE, ON_GPU  # first, since it sets up Triton

# isort: split
import numpy as np
import torch
import transformers
from device_parts import table

from headrace_worker.engine.backends.cuda.encoder import CudaEncoder
from headrace_worker.engine.backends.cuda.load import native_encoder
from headrace_worker.engine.backends.cuda.weights import CheckpointTensors
from headrace_worker.engine.disk_cache import default_cache_dir
from headrace_worker.engine.interface import Passage
from headrace_worker.engine.loading.inspection.encoders import bert_shape
from headrace_worker.engine.models.weights import WeightFiles

_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIG = transformers.BertConfig(**{} if ON_GPU else _TINY)  # by default it is BERT-base
LENGTHS = (1, 15, 16, 17, 64, 65, 256, 257, 512) if ON_GPU else (1, 17)  # around a page, a block and a segment
# The passages in a step and the tokens of each. On a GPU these fill each size of step that has tuned products.
STEPS = [(1, 16), (8, 64), (16, 128), (512, 16), (64, 128), (16, 512)] if ON_GPU else [(2, 8)]
LEAST_COSINE = 0.9999


class Encoders(NamedTuple):
    ours: CudaEncoder
    theirs: transformers.BertModel  # in float32


def load():
    """Give one set of random weights to transformers, and to our encoder as a worker would."""
    torch.manual_seed(0)
    theirs = transformers.BertModel(CONFIG).eval()
    for name, weight in theirs.named_parameters():
        if weight.ndim == 1 or "self" in name:  # or the biases would be zero, and the attention nearly even
            weight.data += torch.randn_like(weight) / 25
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        tensors = CheckpointTensors(WeightFiles([Path(folder, "model.safetensors")]).named)
        shape = bert_shape(CONFIG, takes_types=True)
        ours = native_encoder(shape, tensors, DEVICE, max(LENGTHS), False, default_cache_dir())
    return Encoders(ours, theirs.to(DEVICE))


@torch.inference_mode()
def check(encoders):
    """Compare every token's state with transformers', and its bits alone with those in each size of step."""
    passages = [_passages(1, length)[0] for length in LENGTHS]
    together, least = encoders.ours.states(passages), 1.0
    for passage, found in zip(passages, together, strict=True):
        tokens = torch.tensor(passage.tokens, device=DEVICE)[None]
        types = torch.arange(tokens.shape[1], device=DEVICE)[None] >= tokens.shape[1] - passage.second
        exact = encoders.theirs(tokens, token_type_ids=types.long()).last_hidden_state[0].cpu()
        least = np.minimum(least, torch.cosine_similarity(torch.from_numpy(found), exact).min().item())
    print(f"The least cosine of a token's state with transformers' in float32 is {least:.7f}.")
    assert least >= LEAST_COSINE, "that is too little"

    differing = 0
    for passage, expected in zip(passages, together, strict=True):
        for count, length in [(0, 1), *STEPS]:
            count = min(count, (encoders.ours.step_tokens - len(passage.tokens)) // length)
            differing += (encoders.ours.states([*_passages(count, length), passage])[-1] != expected).sum()
    print(f"{differing} numbers of the encoder's states differ between steps.")
    assert not differing, "none should"


@torch.inference_mode()
def step_times(encoders):
    model = encoders.theirs.half() if ON_GPU else encoders.theirs

    def theirs(passages):
        tokens = torch.from_numpy(np.stack([it.tokens for it in passages])).to(DEVICE)
        return model(tokens).last_hidden_state.float().cpu()

    def seconds(states, passages):
        times = []
        for _ in range(9 if ON_GPU else 1):
            start = time.perf_counter()
            states(passages)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    print("Milliseconds a step of passages x tokens, with all states copied to the host.\n")
    table(
        [f"{count}x{length}" for count, length in STEPS],
        {
            row: [f"{1000 * seconds(states, _passages(*step)):.2f}" for step in STEPS]
            for row, states in {"Headrace's encoder": encoders.ours.states, "transformers": theirs}.items()
        },
    )


def _passages(count, length):
    """Random pairs of texts."""
    return [
        Passage(it, length // 2)
        for it in np.random.default_rng(length).integers(CONFIG.vocab_size, size=(count, length))
    ]
