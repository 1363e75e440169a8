"""Checks and times the CUDA path on this machine's GPU, with random weights and no download.

A part that fails says why, the others still run, and the exit status is 1. Without a GPU it runs a tiny shape in
Triton's interpreter, which checks the logic and says nothing of bits or speed.
"""

import argparse
import gc
import logging
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("gpu")))

import subject  # first, since it sets up Triton

# isort: split

import device_parts
import encoder_parts
import torch
import triton
from stack_parts import Deployment

from rig.gpu import SHAPES
from rig.stack import Stack

failed = []


def part(title, work, *needs):
    """Run `work` with what earlier parts made, unless one of them failed."""
    print(f"\n## {title}\n", flush=True)
    start, outcome = time.perf_counter(), None
    try:
        assert None not in needs, "it needs a part that failed"
        outcome = work(*needs)
    except Exception:
        failed.append(title)
        traceback.print_exc(limit=-4, file=sys.stdout)
    print(f"\n({'FAILED' if title in failed else 'done'} in {time.perf_counter() - start:.0f} s)", flush=True)
    return outcome


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b" if subject.ON_GPU else "tiny")
    name = parser.parse_args().shape
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    device = torch.cuda.get_device_name() if subject.ON_GPU else "Triton's interpreter"
    print(f"# {name} on {device}, with torch {torch.__version__} and Triton {triton.__version__}")

    part("Against transformers", device_parts.against_transformers, name)
    release_memory()
    runner = part("Kernels against their references, and tuning", subject.runner_of, name)
    part("Graphs, and the same bits in any batch", device_parts.same_bits, runner)
    part("The same bits in a long context", device_parts.long_context, runner)
    part("Steps", device_parts.step_times, name, runner)
    alone = part("The engine alone", device_parts.engine_rates, name, runner)
    del runner
    release_memory()
    encoders = part("Loading the encoder, and tuning", encoder_parts.load)
    part("The encoder against transformers, and its bits in any batch", encoder_parts.check, encoders)
    part("The encoder's steps", encoder_parts.step_times, encoders)
    del encoders
    release_memory()
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        deployment = part("Starting the stack", Deployment, stack, name)
        part("The stack's speed", lambda it: it.rates(alone), deployment)
        part("The same bytes through a kill", Deployment.same_bytes, deployment)
    print(f"\nFailed: {'; '.join(failed)}." if failed else "\nEvery part passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
