"""The machine code of a step, written as Python that emits LLVM IR. docs/kernels.md explains the arithmetic."""
