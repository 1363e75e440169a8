"""Reads the lines of a batch's output and error files."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.tables.cells import as_json, as_text
from headrace.tables.table import Outcome

_NEVER_RAN = ("batch_expired", "batch_cancelled")
_POSITION = re.compile(r"^prompt 0(?: failed)?: |(?<=^prompt) 0")  # in its request, which would read as a row's number


def outcomes_in(path: Path) -> Iterator[tuple[int, Outcome]]:
    with path.open("rb") as file:
        for line in map(json.loads, file):
            body = (line.get("response") or {}).get("body") or {}
            error = body.get("error") or line.get("error")
            if line.get("custom_id") is not None and not (error and error.get("code") in _NEVER_RAN):
                outcome = Outcome.failure(_POSITION.sub("", error["message"])) if error else _outcome(body)
                yield int(line["custom_id"]), outcome


def _outcome(body: dict[str, Any]) -> Outcome:
    choices = body["choices"]
    answers = [_answer(choice) for choice in choices]
    worst = next((choice for choice in choices if choice.get("error")), choices[0])
    error = worst.get("error") or ("it was aborted" if worst["finish_reason"] == "abort" else None)
    return Outcome(answers[0] if len(answers) == 1 else as_json(answers), worst["task"], worst["finish_reason"], error)


def _answer(choice: dict[str, Any]) -> str:
    if (message := choice.get("message")) is None:
        return as_text(choice["text"])
    return as_text(message.get("tool_calls") or message["content"])
