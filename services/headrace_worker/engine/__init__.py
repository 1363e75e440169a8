"""Engines turn generations into chunks of tokens. Start at `interface.py`; `loading/` chooses and builds one.

`loop.py` runs a local model on a thread, and owns a core: `paged/`, or `windowed.py` for models that it cannot take.
The paged core schedules each step, and launches it on a model runner from `backends/`.
`remote/` calls another server, `audio/` hears and speaks, and `media/` turns pictures and sound into embeddings.
"""
