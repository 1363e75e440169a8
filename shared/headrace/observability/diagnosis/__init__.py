"""What `headrace doctor` checks. `gathering.py` asks Redis; the rest is pure, and turns a state into findings."""
