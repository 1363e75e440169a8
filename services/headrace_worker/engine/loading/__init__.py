"""From a model's name to a running engine. `factory.py` builds what `selection.py` chooses."""
