"""Spells text, a model's markers and JSON Schemas as rules of llguidance's Lark."""

import json
from collections.abc import Iterable

from headrace.families import MARKER, PATTERNS, PLACEHOLDER
from headrace.requests.request import Json
from headrace.tokenizer import Tokenizer

# What may come between JSON's tokens: room for indentation, but not for the endless blank lines of a small model.
_WHITESPACE = r"[ ]{1,2}|\n[ ]{0,20}|\n\t{1,10}"


class Rules(dict[str, str]):
    """A grammar's rules by name, for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(start="")
        self._tokens = tokenizer.added_tokens

    def __str__(self) -> str:
        return "\n".join(f"{name}: {rule}" for name, rule in self.items())

    def add(self, rule: str) -> str:
        """Add a rule, and return its name."""
        self[name := f"rule_{len(self)}"] = rule
        return name

    def literal(self, text: str) -> str:
        """The rule for a text, in which each marker is its token if the tokenizer has added one."""
        parts, run = [], ""
        for piece in MARKER.split(text):
            if piece in self._tokens and MARKER.fullmatch(piece):
                parts += [json.dumps(run, ensure_ascii=False)] * bool(run) + [f"<[{self._tokens[piece]}]>"]
                run = ""
            else:
                run += piece
        return " ".join(parts + [json.dumps(run, ensure_ascii=False)] * bool(run or not parts))

    def any_of(self, forms: Iterable[str]) -> str:
        """The rule for one of these texts, which may have placeholders."""

        def rule(form: str) -> str:
            return " ".join(
                f"/{PATTERNS[it]}/" if it in PATTERNS else self.literal(it) for it in PLACEHOLDER.split(form)
            )

        return f"({' | '.join(map(rule, forms))})"

    def text(self, without: str = "", not_starting: Iterable[str] = ()) -> str:
        """The rule for free text, which may be empty."""
        barred = [f"(?s:.*){escaped(without)}"] if without else []
        barred += ["".join(PATTERNS.get(it) or escaped(it) for it in PLACEHOLDER.split(form)) for form in not_starting]
        return self._named("TEXT", "", "/(?s:.+)/" + "".join(f" & ~/{it}(?s:.*)/" for it in barred)) + "?"

    def text_until(self, end: str) -> str:
        """The rule for free text and then `end`. The text may not spell its marker, or it would be read as one."""
        before, marker, *_ = MARKER.split(end)
        if marker in self._tokens and not before:
            return f"{self.text(without=marker)} {self.literal(end)}"
        if marker in self._tokens:  # the text takes what comes before the marker
            text = self._named("TEXT", "", f"/(?s:.*){escaped(before)}/ & ~/(?s:.*){escaped(marker)}(?s:.*)/")
            return f"{text} {self.literal(end.removeprefix(before))}"
        return self._named("text", "[lazy]", f"/(?s:.*){escaped(end)}/")

    def _named(self, prefix: str, options: str, rule: str) -> str:
        """Add a rule that may be needed many times only once."""
        name = next((name for name, it in self.items() if it == rule), f"{prefix}_{len(self)}{options}")
        self[name] = rule
        return name.removesuffix(options)


def json_rule(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": _WHITESPACE}})


def escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
