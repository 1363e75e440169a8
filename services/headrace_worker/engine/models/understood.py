"""Checks a format's settings against a table, so that none which changes the weights' meaning is passed over."""

import json
from collections.abc import Container, Mapping
from typing import Any

from headrace_worker.engine.interface import LoadError


def require_understood(what: str, settings: Any, harmless: str, allowed: Mapping[str, Container[Any]]) -> None:
    """Raise LoadError for a setting that is not `allowed`, unless it is unknown and off, or a word of `harmless`."""
    if not isinstance(settings, dict):
        raise LoadError(f"its {what} settings are {json.dumps(settings)[:80]}, and must be a JSON object")
    for key, value in settings.items():
        fits = value in allowed[key] if key in allowed else not value or key in harmless.split()
        if not fits:
            raise LoadError(f"its {what} setting {key} = {json.dumps(value)[:80]} is not understood")
