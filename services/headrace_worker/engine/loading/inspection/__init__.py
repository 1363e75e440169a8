"""Runs in a child process: reads a model with transformers, and tries our forward passes against it."""
