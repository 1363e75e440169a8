"""A model with random weights in a named shape. As a program, `subject.py SHAPE worker FLAGS` is a worker for it."""

import os
import sys
from argparse import ArgumentParser
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

from headrace_worker.engine.loading.host import detect_device

if detect_device() != "cuda":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import tokenizers

from headrace.messages import Card, Vocabulary
from headrace.settings.worker import WorkerSettings
from headrace.tokenizer import Tokenizer
from headrace_cli.flags import export_flags, load
from headrace_worker.engine.backends.cuda.load import native_runner, prove
from headrace_worker.engine.backends.cuda.runner import STEP_TOKENS
from headrace_worker.engine.disk_cache import default_cache_dir
from headrace_worker.engine.loop import EngineLoop
from headrace_worker.engine.paged.core import PagedCore
from headrace_worker.engine.paged.runner import PAGE
from headrace_worker.main import run
from rig.gpu import DEVICE, RandomTensors, shape_of
from rig.interpreter import prepare_interpreter

ON_GPU = DEVICE.type == "cuda"
CONTEXT, POOL_TOKENS = (16_384, 256 * 1024) if ON_GPU else (64, 512)

if not ON_GPU:
    prepare_interpreter()


def runner_of(name, step_tokens=STEP_TOKENS if ON_GPU else 16):
    """Loaded as a worker would, with as many of POOL_TOKENS as there is room for, and not yet proved."""
    import torch

    runner = native_runner(shape_of(name), RandomTensors(name), DEVICE, CONTEXT, step_tokens, default_cache_dir())
    runner.free_caches()
    room = int(0.8 * torch.cuda.mem_get_info()[0]) // runner.page_bytes if ON_GPU else POOL_TOKENS
    runner.allocate(min(POOL_TOKENS // PAGE, room))
    return runner


def engine_of(name, runner, fingerprint="", hold_seconds=0.25):
    tokenizer = _tokenizer(size := runner.model.vocab_size)
    sizes = {"context": min(CONTEXT, runner.pages * PAGE), "vocab_size": size, "eos_tokens": (0,)}
    card = Card(
        model=name, revision="random", tokenizer=tokenizer.digest, engine="paged", fingerprint=fingerprint, **sizes
    )
    return EngineLoop(card, tokenizer, PagedCore(runner), hold_seconds)


def _tokenizer(size):
    """An end token, the bytes, and made-up words."""
    words = ("Ġ" + "".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))
    pieces = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *islice(words, size - 257)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<end>"])
    return Tokenizer(Vocabulary(tokenizer_json=backend.to_str(), chat_template=None, special_tokens={}))


if __name__ == "__main__":

    def engine(config):
        runner = runner_of(sys.argv[1])
        return engine_of(sys.argv[1], runner, prove(runner).fingerprint, config.stream_hold_ms / 1000)

    export_flags(ArgumentParser(), sys.argv[3:], WorkerSettings)
    run(load(WorkerSettings), engine)
