"""Engines turn generations into deltas. Start at `interface.py`; `factory.py` chooses one.

`paged/` is the usual one, and `windowed.py` takes the models that it cannot. Both run on the thread of `threaded.py`,
and keep each generation in `runs.py`. `remote/` calls another server, and `audio/` hears and speaks.

`paged/` schedules, and leaves the arithmetic to a forward pass: `cpu/` (our kernels), `portable/` (torch) or `cuda/`.
`examine/` finds out which of those a model can have, and `media/` turns pictures and sound into their inputs.
"""
