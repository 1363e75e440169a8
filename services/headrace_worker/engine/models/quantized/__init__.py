"""Quantized safetensors checkpoints: FP8, AWQ, GPTQ and compressed-tensors. Only their weights stay quantized."""
