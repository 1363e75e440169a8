"""The model runners: `cpu/` on our own kernels, `torch/` on transformers' modules, and `cuda/` with Triton."""
