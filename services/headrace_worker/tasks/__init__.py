"""A task is a module here with `async def run(job, model)`, and a line in `headrace.catalog`.

`completion.py` is the smallest. `model.py` is what they all call, and the modules with no `run` serve those with one.
"""
