"""The replies that only a gateway gives. Whole completions, which batches give too, are in `headrace.edge.answer`."""
