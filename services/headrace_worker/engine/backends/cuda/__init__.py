"""The paged engine's forward pass on CUDA: the portable one, with Triton kernels and CUDA graphs."""
