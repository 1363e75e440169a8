"""How each family of models writes its reasoning and its tool calls.

Prompts, grammars and the reader of replies all work from these two tables. A stored request names its rows, so a
row's name cannot change.
"""

import json
import re
from typing import Literal, NamedTuple

NAME, ID = "$name", "$id"  # stand for a function's name and a call's id
# A name has no character that ends it in some family's form, or that JSON escapes.
PATTERNS = {NAME: r"[^\x00-\x20\x22$<>\[\\\]{}\x7f]{1,128}", ID: "[A-Za-z0-9]{9}"}
NAME_RULE = "1 to 128 characters, with no space, control character, double quote, $, backslash or any of <>[]{}"
PLACEHOLDER = re.compile(r"(\$name|\$id)")
MARKER = re.compile(r"(<[^<>\s=]+>|\[/?[A-Z_]+\])")  # what a tokenizer may have one token for

# XML arguments are a list of these. Gemma's are JSON with bare keys, and with this in place of quotation marks.
PARAMETER, PARAMETER_END = "<parameter=$name>\n", "\n</parameter>"
GEMMA_QUOTE = '<|"|>'


class ThoughtForm(NamedTuple):
    sign: str  # in the chat template
    start: str
    end: str
    empty: str = ""  # put after a prompt to skip the thought, where the template has no switch
    no_effort: str = "none"  # the lowest `reasoning_effort` that the model knows
    history: Literal["reasoning_content", "thinking", "part"] = "reasoning_content"  # where a template looks for it
    # Where a reply is a series of messages, `end` ends any of them, and text for the user has one of these headers.
    headers: tuple[str, ...] = ()


class CallForm(NamedTuple):
    """Calls are: an opening, then a head, arguments and a tail for each, with separators between, then the closing."""

    openings: tuple[str, ...]
    heads: tuple[str, ...]
    tails: tuple[str, ...] = ("",)
    separator: str | None = None  # None: a turn has only one call
    closing: str = ""
    arguments: Literal["json", "xml", "gemma"] = "json"
    leading: bool = False  # a call is a whole message, and never follows text within one
    short_ids: bool = False  # the template refuses any id but nine letters and digits

    @property
    def marker(self) -> str:
        """The first marker of a call."""
        return MARKER.split(self.openings[0] + self.heads[0])[1]

    def text(self, name: str, arguments: str) -> str:
        """A lone call, as the model would write it."""
        head = self.heads[0].replace(NAME, json.dumps(name, ensure_ascii=False)[1:-1])
        return self.openings[0] + head + arguments + self.tails[0] + self.closing

    def starts(self, formatted: bool) -> tuple[str, ...]:
        """What tells calls from text at a message's start. Beside `formatted` text, JSON alone cannot."""
        if not self.leading:
            return (self.marker,)
        bare = [it for it in self.heads if "" in self.openings and not (formatted and it.startswith("{"))]
        return (*filter(None, self.openings), *bare)


THOUGHTS = {
    "gpt-oss": ThoughtForm(
        sign="<|channel|>",
        start="<|channel|>analysis<|message|>",
        end="<|end|><|start|>assistant",
        empty="<|channel|>analysis<|message|><|end|><|start|>assistant",
        no_effort="low",
        history="thinking",
        headers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
    ),
    "gemma": ThoughtForm("<channel|>", "<|channel>thought", "<channel|>"),
    "mistral": ThoughtForm("[/THINK]", "[THINK]", "[/THINK]", empty="[THINK][/THINK]", history="part"),
    "think": ThoughtForm("</think>", "<think>", "</think>"),
}

_BEGIN, _SEP, _END = (f"<\uff5ctool▁{it}\uff5c>" for it in ("call▁begin", "sep", "call▁end"))
_BEGIN_ALL, _END_ALL = (f"<\uff5ctool▁calls▁{it}\uff5c>" for it in ("begin", "end"))

CALLS = {
    "qwen": CallForm(("<tool_call>",), ('\n{"name": "$name", "arguments": ',), ("}\n</tool_call>",), "\n<tool_call>"),
    "qwen-xml": CallForm(
        ("<tool_call>",), ("\n<function=$name>\n",), ("</function>\n</tool_call>",), "\n<tool_call>", arguments="xml"
    ),
    "llama": CallForm(
        ("<|python_tag|>", ""),
        ('{"name": "$name", "parameters": ', '{"type": "function", "name": "$name", "parameters": '),
        ("}",),
        leading=True,
    ),
    "mistral-array": CallForm(
        ("[TOOL_CALLS][", "[TOOL_CALLS] ["),
        ('{"name": "$name", "arguments": ',),
        ("}", ', "id": "$id"}'),
        separator=", ",
        closing="]",
        short_ids=True,
    ),
    "mistral": CallForm(
        ("[TOOL_CALLS]",), ("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"), separator="[TOOL_CALLS]", short_ids=True
    ),
    "gemma": CallForm(("<|tool_call>",), ("call:$name",), ("<tool_call|>",), "<|tool_call>", arguments="gemma"),
    "deepseek-v3": CallForm(
        (_BEGIN_ALL,), (f"{_BEGIN}function{_SEP}$name\n```json\n",), (f"\n```{_END}",), "\n", _END_ALL
    ),
    "deepseek-v3.1": CallForm((_BEGIN_ALL,), (f"{_BEGIN}$name{_SEP}",), (_END,), "", _END_ALL),
    "gpt-oss": CallForm(
        ("",),
        (
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
            "<|channel|>commentary to=functions.$name<|message|>",
            "<|channel|>analysis to=functions.$name <|constrain|>json<|message|>",
            " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>",
            " to=functions.$name<|channel|>commentary json<|message|>",
        ),
        leading=True,
    ),
}

# For a model whose template shows no form that is known.
DEFAULT_THOUGHT, DEFAULT_CALL = "think", "qwen"


def thought_in(template: str) -> str | None:
    """The name of the form in which a model with this chat template reasons, if it does."""
    return next((name for name, form in THOUGHTS.items() if form.sign in template), None)


def markers_of(*forms: ThoughtForm | CallForm) -> set[str]:
    texts = [text for form in forms for it in form for text in (it if isinstance(it, tuple) else [it])]
    texts += [GEMMA_QUOTE] * ("gemma" in texts)
    return {marker for text in texts if isinstance(text, str) for marker in MARKER.findall(text)}
