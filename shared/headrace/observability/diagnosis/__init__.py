"""What `headrace doctor` checks. `gathering.py` asks Redis; the rest is pure: facts in, findings out."""
