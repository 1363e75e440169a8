"""The Llama family on kernels that are generated for this processor with LLVM."""
