"""Thinking is switched off for a task's prompts, but some models think anyway. That is never the answer."""

import re

from msgspec.structs import replace

from headrace.families import DEFAULT_THOUGHT, THOUGHTS, ThoughtForm
from headrace.messages import Sampling
from headrace.tokenizer import Tokenizer


def form_of(tokenizer: Tokenizer) -> ThoughtForm:
    """How the model would mark a thought. One with channels has none, since its prompt opens the answer."""
    return tokenizer.thought if tokenizer.thought and not tokenizer.thought.headers else THOUGHTS[DEFAULT_THOUGHT]


def with_markers(sampling: Sampling, tokenizer: Tokenizer) -> Sampling:
    """Keeps the markers in the text where they are special tokens, which are otherwise dropped."""
    return replace(sampling, keep_special=True) if form_of(tokenizer).end in tokenizer.reply_markers else sampling


def tokens_of(reply: str, tokenizer: Tokenizer) -> list[int]:
    """Tokenize a model's reply again. It may quote the client, so only the markers of thinking are markers."""
    form = form_of(tokenizer)
    pieces = re.split(f"({re.escape(form.start)}|{re.escape(form.end)})", reply)
    pieces[::2] = tokenizer.markers.escape(pieces[::2])
    return tokenizer.encode_chat("".join(pieces))


def unfinished(text: str, tokenizer: Tokenizer) -> bool:
    form = form_of(tokenizer)
    return text.lstrip().startswith(form.start) and form.end not in text


def answer_in(text: str, tokenizer: Tokenizer) -> str:
    """What follows the thinking. A reasoning model may leave out the opening marker."""
    if unfinished(text, tokenizer):
        return ""
    form = form_of(tokenizer)
    reasons = text.lstrip().startswith(form.start) or form is tokenizer.thought
    return text.split(form.end, 1)[-1] if reasons else text
