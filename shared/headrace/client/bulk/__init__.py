"""Answers the rows of a table through batches. `headrace run` and `Client.map` are both built on it."""
