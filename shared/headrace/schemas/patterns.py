"""A schema's regexes: respelled from JavaScript's and Python's syntax into Rust's, and rid of what no grammar has."""

import re

_TOKEN = re.compile(
    r"""\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w | \\u\w{4} | \\x\w\w | \\[pPux]\{[^}]*\} | \\k<\w+> | \\c[A-Za-z]
    | \\[1-9]\d* | \\. | \[:\^?[a-z]+:\] | \(\?P=\w+\) | \(\?<?[=!] | \(\?P?<\w+> | \(\?[a-zA-Z-]*[:)>]
    | (?:\{\d+,?\d*\}|[*+?])[?+]? | .""",
    re.VERBOSE | re.DOTALL,
)
_LAST = "\U0010ffff"
# JSON Schema's \d and \w are ASCII's.
_SETS = {r"\d": "0-9", r"\w": "0-9A-Z_a-z", r"\D": rf"\x00-/:-{_LAST}", r"\W": rf"\x00-/:-@\x5b-\x5e`\x7b-{_LAST}"}
_SPELLINGS = {r"\0": r"\x00", r"\/": "/", r"\<": "<", r"\>": ">"}
_OUTSIDE_CLASSES = {r"\A": "^", r"\Z": "$", r"\z": "$", "{": r"\{", "}": r"\}", "]": r"\]"}
_INSIDE_CLASSES = {r"\b": r"\x08", "[": r"\[", "]": r"\]", "&": r"\x26", "~": r"\x7e"}
_POSIX = {
    "alpha": "A-Za-z",
    "alnum": "0-9A-Za-z",
    "digit": "0-9",
    "xdigit": "0-9A-Fa-f",
    "lower": "a-z",
    "upper": "A-Z",
}
_INSIDE_CLASSES |= {f"[:{name}:]": members for name, members in _POSIX.items()}
_ANYTHING = r"[\s\S]"
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCE = re.compile(r"\\[1-9k]|\(\?P=")
_QUANTIFIER = re.compile(r"(\{\d+,?\d*\}|[*+?])[?+]?")


def respelled(pattern: str) -> str:
    """The same regex in the syntax that both the grammar's compiler and the validator read alike."""
    return "".join(_tokens(pattern))


def regular_parts(pattern: str) -> tuple[list[str], bool]:
    """Return regexes with no look-around, word boundary or back reference, and whether they are exact.

    Whatever matches `pattern` matches them all. If they are exact, nothing else does.
    """
    items, parts, exact = _grouped(_tokens(pattern)), [], True
    # A look-ahead at the very start is one more regex for the whole string.
    while items[:1] == ["^"] and "|" not in items and isinstance(ahead := items[1:2] and items[1], list) and ahead:
        if ahead[0] == "(?=":
            text, whole = _regular(ahead[1:-1])
            parts.append(f"^(?:{text})")
            exact &= whole
        elif ahead[0] == "(?!":
            others = _complement(ahead[1]) if len(ahead) == 3 else None
            parts += [f"^(?:{others}{_ANYTHING}*)?$"] if others else []
            exact &= bool(others)
        else:
            break
        del items[1]
    text, whole = _regular(items)
    return [text, *parts], exact and whole


Items = list["str | Items"]  # a group is a list, with its parentheses


def _tokens(pattern: str) -> list[str]:
    """Split a regex into respelled tokens, of which a whole class is one."""
    tokens: list[str] = []
    members: list[str] | None = None  # of the class that is open
    at = 0
    while found := _TOKEN.match(pattern, at):
        token = found[0] if members is None or found[0][0] in "\\[" else found[0][0]
        at += len(token)
        if members is not None and token == "]" and (members not in ([], ["^"]) or not _closes(pattern[at:])):
            tokens.append(_class(members))
            members = None
        elif members is not None:
            members.append(token)
        elif token == "[":
            members = []
        else:
            tokens.append(f"[{_SETS[token]}]" if token in _SETS else _OUTSIDE_CLASSES.get(token) or _character(token))
    return tokens if members is None else [*tokens, "[", *members]


def _closes(rest: str) -> bool:
    """Whether a later `]` closes the class that `[]` or `[^]` begins. In JavaScript each of those is a whole class."""
    return re.match(r"(?:\\.|[^\\\[\]])*\]", rest) is not None


def _class(members: list[str]) -> str:
    if members in ([], ["^"]):
        return _ANYTHING if members else r"[^\s\S]"
    spelled = []
    for before, member, after in zip(["", *members], members, [*members[1:], ""], strict=False):
        if member == "-" and not {before, after}.isdisjoint((*_SETS, r"\s", r"\S")):
            member = r"\-"  # a set cannot be the end of a range
        spelled.append(_SETS.get(member) or _INSIDE_CLASSES.get(member) or _character(member))
    return f"[{''.join(spelled)}]"


def _character(token: str) -> str:
    if len(token) == 12 and token.startswith("\\u") and "{" not in token:  # a surrogate pair
        return bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be")
    if len(token) == 3 and token.startswith("\\c"):
        return f"\\x{ord(token[2]) % 32:02x}"
    return token[1] if token[0] == "\\" and not token.isascii() else _SPELLINGS.get(token, token)


def _grouped(tokens: list[str]) -> Items:
    groups: list[Items] = [[]]
    for token in tokens:
        if token.startswith("(") and not token.endswith(")"):
            groups.append([])
            groups[-2].append(groups[-1])
        groups[-1].append(token)
        if token == ")" and len(groups) > 1:
            groups.pop()
    return groups[0]


def _regular(items: Items) -> tuple[str, bool]:
    """Spell items without their assertions, and with any text for a back reference. Say if there were none of these."""
    texts, exact = [], True
    for item in items:
        if item in (r"\b", r"\B") or (isinstance(item, list) and item[0] in _LOOK_AROUNDS):
            text, whole = "", False
        elif isinstance(item, list):
            text, whole = _regular(item)
        elif _BACK_REFERENCE.match(item):
            text, whole = f"(?:{_ANYTHING}*)", False
        elif quantifier := _QUANTIFIER.fullmatch(item):
            text, whole = quantifier[1], not item[1:].endswith("+")  # laziness does not change what matches
        else:
            text, whole = "(?:" if item == "(?>" else item, item != "(?>"
        texts.append(text)
        exact &= whole
    return "".join(texts), exact


def _complement(item: str | Items) -> str | None:
    """The class of all characters but those of a class, or but one. None for any other item."""
    if isinstance(item, list) or item in (".", "^", "$", "|", r"\b", r"\B") or _BACK_REFERENCE.match(item):
        return None
    if item.startswith("["):
        return f"[{item[2:]}" if item[1] == "^" else f"[^{item[1:]}"
    return f"[^{item}]"
