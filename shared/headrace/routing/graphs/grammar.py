"""Compile the patterns of grammar.txt, which explains their notation."""

import re
from functools import lru_cache
from importlib.resources import files

_TEXT = files(__package__).joinpath("grammar.txt").read_text("utf-8")
_RULES = {
    name: "|".join(body.split()) if sign == ":" else body
    for name, sign, body in re.findall(r"(?m)^([A-Z_]+) ([:=]) (.*(?:\n +.*)*)", _TEXT)
}
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]])*\]|\((?P<group>[a-z]+): |\((?!\?)|\s+|(?P<rule>[A-Z_]{3,})")
#: Every word that the rules spell out. At the start of a sentence, a capital letter does not make one a name.
WORDS = frozenset(re.findall(r"\b[a-z]{3,}\b", " ".join(_RULES.values())))
_TOKEN_END = r" ?+(?<!\S)"


def _expand(piece: re.Match[str]) -> str:
    if piece["rule"]:
        return f"(?:(?:{_PIECE.sub(_expand, _RULES[piece[0]])}){_TOKEN_END})"
    if piece["group"]:
        return f"(?P<{piece['group']}>"
    return "(?:" if piece[0] == "(" else _TOKEN_END if piece[0].isspace() else piece[0]


@lru_cache(maxsize=512)
def form(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that is written as the grammar's rules are. It matches whole tokens."""
    return re.compile(rf"(?<!\S)(?:{_PIECE.sub(_expand, pattern)}){_TOKEN_END}")


@lru_cache(maxsize=8192)
def is_a(pattern: str, word: str) -> bool:
    return bool(form(pattern).fullmatch(f"{word} "))


@lru_cache(maxsize=8192)
def _remembered(pattern: str, skeleton: str) -> re.Match[str] | None:
    return form(pattern).search(skeleton)


def search(pattern: str, skeleton: str) -> re.Match[str] | None:
    """Find the first match. Short sentences recur from prompt to prompt, so their results are remembered."""
    return _remembered(pattern, skeleton) if len(skeleton) <= 200 else form(pattern).search(skeleton)
