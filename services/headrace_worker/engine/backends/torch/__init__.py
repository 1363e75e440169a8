"""The paged engine's forward pass for any device: transformers' own modules, with our attention in torch."""
