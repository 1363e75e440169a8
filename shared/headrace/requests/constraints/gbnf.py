"""Translates a regex into GBNF, the grammar notation of llama.cpp, which takes no regexes.

llama.cpp may ignore a grammar that it cannot parse, so whatever it would not take is refused here.
"""

import re
import sys
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any

MAX_RULES = 1999  # llama.cpp's limit on the rules that one repetition makes
_CATEGORIES = {"DIGIT": ["09"], "WORD": ["09", "AZ", "__", "az"], "SPACE": ["\t\r", "  "]}
# Clients write Rust's syntax, in which these are set operations. Python's parser would take them for characters.
_SET_OPERATION = re.compile(r"\[\^?\]?[^\]]*?(\[|&&|--|~~)")

Ranges = list[tuple[int, int]]


def gbnf_of_choices(choices: Iterable[str]) -> str:
    return "root ::= " + " | ".join(f'"{"".join(_character(ord(each)) for each in choice)}"' for choice in choices)


def gbnf_of_regex(regex: str) -> str:
    """Translate a regex to GBNF. Raises ValueError, naming the construct, if it has no translation."""
    if _SET_OPERATION.search(re.sub(r"\\.", "x", regex)):
        raise ValueError("nested classes or set operations")
    try:
        parsed = _parser.parse(regex)
        if parsed.state.flags != re.UNICODE:
            raise ValueError("flags")
        return f"root ::= {_sequence(parsed, first=True, last=True)[0]}"
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"this syntax ({error})") from None


def _sequence(items: Any, first: bool = False, last: bool = False) -> tuple[str, int]:
    """Return the GBNF of parsed items, and how many rules llama.cpp makes of it at most.

    `first` and `last` say whether the items begin and end the regex. Only there may an anchor be, and it adds nothing.
    """
    texts, rules = [], 0
    for at, (code, value) in enumerate(items):
        begins, ends = first and at == 0, last and at == len(items) - 1
        match str(code):
            case "LITERAL":
                texts.append(f'"{_character(value)}"')
            case "NOT_LITERAL":
                texts.append(_class(_complement([(value, value)])))
            case "ANY":
                texts.append(r"[^\n]")
            case "IN":
                texts.append(_class(_ranges(value)))
            case "SUBPATTERN" if any(value[1:3]):
                raise ValueError("flags")
            case "SUBPATTERN" | "BRANCH":
                branches = value[1] if str(code) == "BRANCH" else [value[3]]
                inner, counts = zip(*(_sequence(branch, begins, ends) for branch in branches), strict=True)
                texts.append(f"({' | '.join(inner)})")
                rules += sum(counts) + 1
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, repeated = value
                (text, count), endless = _sequence(repeated), most == _parser.MAXREPEAT
                times = max(least if endless else most, 1)
                if endless and repeated.getwidth()[0] == 0:
                    raise ValueError("an endless repetition of what may be empty")
                if (count + 1) * times > MAX_RULES:
                    raise ValueError(f"a repetition this long; its count times its parts may be {MAX_RULES} at most")
                texts.append(f"({text}){{{least},{'' if endless else most}}}" if most else '""')
                rules += count + 1 + times
            case "AT" if (begins and "BEGINNING" in str(value)) or (ends and "END" in str(value)):
                pass
            case _:
                raise ValueError("anchors inside it, word boundaries or possessive repetition")
    return " ".join(texts) or '""', rules


def _ranges(members: Any) -> Ranges:
    """The code points of a parsed class. Its \\d, \\w and \\s are ASCII's."""
    ranges: Ranges = []
    for code, value in members:
        if str(code) == "CATEGORY":
            own = [(ord(pair[0]), ord(pair[1])) for pair in _CATEGORIES[str(value).rpartition("_")[2]]]
            ranges += _complement(own) if "NOT" in str(value) else own
        elif str(code) != "NEGATE":
            ranges.append(value if str(code) == "RANGE" else (value, value))
    return _complement(ranges) if str(members[0][0]) == "NEGATE" else ranges


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 1  # llama.cpp takes code point 0 for the end of a text
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, 0)]:
        gaps += [(start, low - 1)] if start < low else []
        start = max(start, high + 1)
    return gaps


def _class(ranges: Ranges) -> str:
    if not ranges:
        raise ValueError("an empty class")
    return "[" + "".join(f"{_character(low)}-{_character(high)}" for low, high in ranges) + "]"


def _character(code: int) -> str:
    return chr(code) if chr(code).isalnum() else f"\\x{code:02x}" if code < 0x100 else f"\\U{code:08x}"
