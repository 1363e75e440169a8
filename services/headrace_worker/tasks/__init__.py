"""A task is a module here with `async def run(job, model)`, and an entry in `headrace.registry`.

`completion.py` is the smallest. `model.py` is what they all call, and the modules with no `run` serve those with one.
"""
