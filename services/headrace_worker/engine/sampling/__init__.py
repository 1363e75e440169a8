"""Choosing the next token. The same seed gives the same token on every back end that has the same logits."""
