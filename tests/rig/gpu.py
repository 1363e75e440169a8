"""For running the CUDA path with no download, and in Triton's interpreter where there is no GPU."""

import zlib

import torch
import transformers

from headrace_worker.engine.loading.inspection.family import llama_shape

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
SHAPES = {
    "tiny": ("qwen3", (64, 64, 1, 2, 1, 16, 320)),
    "smollm2-135m": ("llama", (576, 1536, 30, 9, 3, 64, 49152)),
    "qwen3-0.6b": ("qwen3", (1024, 3072, 28, 16, 8, 128, 151936)),
    "qwen3-8b": ("qwen3", (4096, 12288, 36, 32, 8, 128, 151936)),
}


def config_of(name, **changes):
    architecture, sizes = SHAPES[name]
    return transformers.AutoConfig.for_model(architecture, **dict(zip(_SIZES, sizes, strict=True)) | changes)


def shape_of(name, **changes):
    return llama_shape(config_of(name, **changes))


class RandomTensors:
    """A checkpoint of one of SHAPES. Each tensor follows from its name, so every process gets the same model."""

    def __init__(self, name, device=DEVICE):
        self._has_head_norms, self._device = SHAPES[name][0] == "qwen3", device

    def __contains__(self, name):
        return name.endswith(".weight") and (self._has_head_norms or "q_norm" not in name)

    def read(self, name, *shape):
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self._device)
        if len(shape) == 1:
            return (1 + noise / 10).bfloat16()
        spread = {"embed_tokens.weight": shape[1] ** 0.5, "lm_head.weight": 3}.get(name, 1)
        return noise.mul_(spread * shape[1] ** -0.5).bfloat16()


def use_cuda_path(patch):
    """Have `--device cuda` compute in float32, and where there is no GPU in the interpreter with recorded graphs."""
    import pytest

    pytest.importorskip("triton")
    from headrace_worker.engine.backends.cuda import load
    from headrace_worker.engine.backends.torch import device, pretrained
    from rig.interpreter import prepare_interpreter
    from rig.recording import record_graphs

    for module in (load, pretrained):
        patch.setattr(module, "precision", lambda *_: torch.float32)
    if DEVICE.type != "cuda":
        prepare_interpreter()
        record_graphs(patch)
        patch.setattr(device, "open_device", lambda name, threads: DEVICE)
        patch.setattr(device, "free_device_memory", lambda name: 1 << 31)


def skip_checks(patch):
    """Leave out the checks at load, which are slow in the interpreter, for a test that is about something else."""
    for name in ("check_attention", "check_sampler", "other_bits"):
        patch.setattr(f"headrace_worker.engine.backends.cuda.check.{name}", lambda *_: "")
