"""Thinking is switched off for a task's prompts, but some models think anyway. That is never the answer."""

import re

from msgspec.structs import replace

from headrace.messages import Sampling
from headrace.tokenizer import THINK, THINK_END, Tokenizer


def with_markers(sampling: Sampling, tokenizer: Tokenizer) -> Sampling:
    """Keeps the markers in the text where they are special tokens, which are otherwise dropped."""
    dropped = not tokenizer.decode(tokenizer.encode(THINK_END, add_special=False))
    return replace(sampling, keep_special=True) if dropped else sampling


def tokens_of(reply: str, tokenizer: Tokenizer) -> list[int]:
    """Tokenize a model's reply again. It may quote the client, so only the markers of thinking are markers."""
    pieces = re.split(f"({THINK}|{THINK_END})", reply)
    pieces[::2] = tokenizer.markers.escape(pieces[::2])
    return tokenizer.encode_chat("".join(pieces))


def unfinished(text: str) -> bool:
    return text.lstrip().startswith(THINK) and THINK_END not in text


def answer_in(text: str, tokenizer: Tokenizer) -> str:
    """What follows the thinking. A reasoning model may leave out the opening marker."""
    if unfinished(text):
        return ""
    reasons = text.lstrip().startswith(THINK) or THINK_END in (tokenizer.vocabulary.chat_template or "")
    return text.split(THINK_END, 1)[-1] if reasons else text
