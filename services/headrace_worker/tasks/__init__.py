"""The built-in tasks. Each is an async function of a job and a context, and is named in `headrace.registry`.

`generation.py` has the smallest. `context.py` is all that a task knows of the model and of its journal.
"""
