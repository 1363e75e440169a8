"""Logs, metrics, traces, and the diagnosis that `headrace doctor` prints."""
