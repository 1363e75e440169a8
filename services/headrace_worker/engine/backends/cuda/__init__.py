"""The paged engine on CUDA: Triton kernels, replayed as graphs, whose bits do not depend on the batch."""
