"""llama.cpp's format: its header, and the model and the tokenizer in it as transformers would have them."""
