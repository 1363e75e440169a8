"""The forms that a run's answers can have besides text, and the columns that each one fills."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress

from headrace.tables.cells import as_text
from headrace.tables.errors import InputError
from headrace.tables.schemas import Schema, converted, properties
from headrace.tables.table import Column, Form, Outcome
from headrace.vectors import as_floats

_CUT_SHORT = "its answer was cut short; allow it more tokens"


class Labels(Form):
    """Each answer is one of a few labels."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels

    def checked(self, outcome: Outcome) -> Outcome:
        is_cut = outcome.finish_reason == "length" and outcome.answer not in self.labels
        return outcome._replace(error=outcome.error or _CUT_SHORT) if is_cut else outcome


class Probabilities(Form):
    """Each answer is a label, and is stored as JSON together with the probability of every label."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        self.extra = [("confidence", float), *((f"p_{label}", float) for label in labels)]

    def values(self, answer: str) -> Sequence[object]:
        label, probabilities = json.loads(answer)
        return label, float(probabilities[label]), *(float(probabilities[it]) for it in self.labels)


class Records(Form):
    """Each answer is JSON, and each top-level property of its schema has a column.

    The server checks a finished answer against the schema, and a miss arrives as an error. It does not check one that
    ran out of tokens, so that fails here even if it reads as JSON, as `12` of `1234` would.
    """

    def __init__(self, schema: Schema, validate: Callable[[str], object] | None = None) -> None:
        """`validate` is a further check of an answer's text, which raises ValueError."""
        try:
            self._types = properties(schema)
        except (AttributeError, LookupError, TypeError) as error:
            raise InputError(f"--schema is not a JSON Schema: it has a malformed keyword or type ({error})") from error
        self._validate = validate
        self.extra = list(self._types.items())
        self._defaults = {}
        for name, its in (schema.get("properties") or {}).items():
            with suppress(LookupError, TypeError, ValueError):  # it has no default, or one of another type
                converted(its["default"], self._types[name])
                self._defaults[name] = its["default"]

    def checked(self, outcome: Outcome) -> Outcome:
        if outcome.error is not None:
            return outcome
        if outcome.finish_reason == "length":
            return outcome._replace(error=_CUT_SHORT)
        try:
            self.values(answer := as_text(outcome.answer))
            if self._validate:
                self._validate(answer)
        except (ValueError, OverflowError, RecursionError) as error:
            cause = " ".join(as_text(str(error)).split())[:300]
            return outcome._replace(error=f"its answer is not valid: {cause}")
        return outcome

    def values(self, answer: str) -> Sequence[object]:
        found = json.loads(answer)
        record = self._defaults | found if isinstance(found, dict) else {}
        return answer, *(converted(record.get(name), kind) for name, kind in self._types.items())


class Vectors(Form):
    """Each answer is a vector, which is stored as bytes."""

    def __init__(self, dimensions: int) -> None:
        self.dimensions = dimensions

    @property
    def columns(self) -> Sequence[Column]:
        return [("embedding", [float]), ("error", str)]

    def cells(self, outcome: Outcome) -> Sequence[object]:
        return as_floats(outcome.answer) if isinstance(outcome.answer, bytes) else None, outcome.error
