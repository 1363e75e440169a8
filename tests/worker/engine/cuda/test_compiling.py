"""The interpreter has no bfloat16, and takes Python that the compiler does not. So every launch is also compiled.

Run as a program, this makes a model's launches on tensors that hold nothing, for a GPU that need not be there.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from headrace_worker.engine.disk_cache import default_cache_dir

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # the most that one program may have
MODELS = ("qwen3-8b", "smollm2-135m")


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_kernel_and_tile_compiles_and_fits(architecture):
    pytest.importorskip("triton")
    from headrace_worker.engine.backends.cuda import kernels, linear

    paths = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    env["TRITON_CACHE_DIR"] = str(default_cache_dir() / "triton")  # a worker's, and not an earlier test's temporary one
    child = subprocess.run([sys.executable, __file__, str(architecture)], env=env, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    found, limit = json.loads(child.stdout), SHARED_MEMORY[architecture]

    launched = "".join(file.read_text() for file in Path(kernels.__file__).parents[1].glob("*.py"))
    assert {name for name, *_ in found["launches"]} == set(re.findall(r"(?:kernels|tokenwise)\.(\w+)\[", launched))
    assert [launch for launch in found["launches"] if launch[1] > limit] == []
    assert {waits for name, _, waits in found["launches"] if name == "attend"} == {architecture >= 90}

    assert set(found["tiles"]) == set(map(str, linear.TILES))
    too_large = {tile for tile, shared in found["tiles"].items() if shared > limit}
    assert architecture < 90 or not too_large  # the tiles were chosen for Hopper; elsewhere tuning skips some
    assert all(set(tiles) - too_large for tiles in found["candidates"])


def compile_all(architecture):
    import numpy as np
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from headrace_worker.engine.backends.cuda import attention, batch, linear, llama, runner, sampler, weights
    from headrace_worker.engine.backends.cuda.kernels import linear as linear_kernels
    from headrace_worker.engine.backends.cuda.kernels import tokenwise
    from headrace_worker.engine.backends.torch.attention import Layer
    from headrace_worker.engine.sampling.draw import Draw, Processors
    from rig.gpu import RandomTensors, shape_of

    class Driver:
        get_current_target = staticmethod(lambda: GPUTarget("cuda", architecture, 32))
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device: 0)

    class Nothing(RandomTensors):
        def read(self, name, *shape):
            return torch.empty(shape, device=device)

    def only_compile(kernel, *arguments, warmup, run=triton.JITFunction.run, **keywords):
        compiled = run(kernel, *arguments, warmup=True, **keywords)
        launches.append((kernel.__name__, compiled.metadata.shared, "griddepcontrol.wait" in compiled.asm["ptx"]))

    device, launches, tiles, candidates = torch.device("meta"), [], {}, []
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = only_compile
    options = {"EARLY": True, "launch_pdl": True} if architecture >= 90 else {"EARLY": False}
    attention.launch_options = linear.launch_options = llama.launch_options = lambda device: options

    for name in MODELS:
        shape = shape_of(name, num_hidden_layers=1)
        model = llama.Llama(shape, weights.Weights(shape, Nothing(name), torch.bfloat16, device), 32768, 2048)
        model.attention.allocate(64)
        steps, shapes = batch.Batch(2048, model.attention.tile_tokens, device), batch.shapes_up_to(runner.STEP_TOKENS)
        logits = torch.empty(2048, model.logit_columns, dtype=torch.bfloat16, device=device)
        for step in shapes:
            steps.stage_padding(step, steps.tables)
            model.forward(steps.inputs(step), logits[: step.outputs])
        draw = Draw(1, 1.0, 20, 0.9, 0.1, Processors([1], np.arange(2), 1.1, [], None, []), logprobs=5)
        list(sampler.DeviceSampler(shape.vocab_size, device)._draw(logits, [(0, draw, 0)]))

        for rows, (first, *_) in model.products(shapes).values():
            candidates.append([str(tile) for tile in linear.candidates(rows, first) if tile])
            for tile in filter(None, linear.candidates(rows, first)):
                # Each tile is compiled once here. Between them, the architectures give it both of its endings.
                if str(tile) not in tiles and first.gated == ((linear.TILES.index(tile) + architecture) % 2 == 0):
                    linear.multiply(logits.new_empty(rows, first.weight.shape[1]), first, tile)
                    tiles[str(tile)] = launches.pop()[1]

    # What those two models leave out: a bias, SwiGLU behind cuBLASLt, and another decoder's attention.
    linear.multiply(logits[:1, :64].clone(), linear.Linear(logits[:64, :64].clone(), logits[0]), linear.PLAIN)
    linear_kernels.swiglu[(1,)](logits, logits, 2048, **options)
    other = attention.PagedAttention(
        [attention.Heads(6, 2, 96, 80, Layer(0.1, 4096, 50.0))], 8192, logits.dtype, device
    )
    other.allocate(1)
    inputs = steps.inputs(batch.shape_for(1, 63, 2))
    other.store(0, inputs, logits.new_empty(64, 2, 96), logits.new_empty(64, 2, 80))
    other.attend(0, inputs, logits.new_empty(64, 6, 96), logits.new_empty(64, 6, 80))

    # An encoder's attention and norm.
    both_ways = attention.Heads(12, 12, 32, 32, Layer(0.1, 0, 0), causal=False)
    other, stream = attention.PagedAttention([both_ways], 512, torch.float16, device), logits.new_empty(64, 384).half()
    other.allocate(1)
    other.attend(0, steps.inputs(batch.shape_for(0, 64, 1)), stream, stream)
    tokenwise.add_and_layer_norm[(64,)](stream, stream, stream, 1e-12, 384, 384, 512)
    return {"launches": sorted(set(launches)), "tiles": tiles, "candidates": candidates}


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1]))))
