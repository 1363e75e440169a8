"""The kinds of model that our own kernels have to run, as changes to a tiny model's configuration."""


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
LONGROPE = rope("longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8, original_max_position_embeddings=256)
ODD = {"hidden_size": 70, "intermediate_size": 53, "num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 10}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 13, "max_window_layers": 1}

KERNELS = {
    "llama": ("llama", {}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, odd sizes": ("llama", ODD),
    "llama 3 rope": ("llama", LLAMA3),
    "linear rope": ("llama", rope("linear", factor=2.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=2.0)),
    "mistral with a window": ("mistral", {"sliding_window": 13}),
    "qwen2 with a window in one layer": ("qwen2", WINDOW),
    "qwen3 with yarn": ("qwen3", {"head_dim": 32, **YARN}),
}
