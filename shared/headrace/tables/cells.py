"""Converts a cell's value of any type to text or JSON, and gives columns unique names."""

import base64
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from itertools import count
from typing import Any

_GAPS = re.compile(r"[\s_\-\ufeff\u200b]+")
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can hold a lone surrogate, which UTF-8 cannot encode


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value  # NaN is how data frames leave a cell empty


def as_text(value: object) -> str:
    if not isinstance(value, str):
        plain = as_plain(value)
        value = "" if plain is None else plain if isinstance(plain, str) else as_json(plain)
    return value if value.isascii() else _SURROGATE.sub("\ufffd", value)


def as_json(value: object) -> str:
    text = json.dumps(as_plain(value), ensure_ascii=False)
    return text if text.isascii() else _SURROGATE.sub(lambda half: f"\\u{ord(half[0]):04x}", text)


def as_plain(value: object) -> Any:
    """Convert a value to JSON's types. One that JSON has no type for becomes text, and loses no digit."""
    match value:
        case None | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else None if math.isnan(value) else str(value)
        case dict():
            return {str(key): as_plain(each) for key, each in value.items()}
        case list() | tuple():
            return [as_plain(each) for each in value]
        case datetime():
            return value.isoformat(sep=" ")
        case date() | time():
            return value.isoformat()
        case Decimal():
            return f"{value:f}"
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return base64.b64encode(value).decode()
    return str(value)


def builtin(value: Any) -> Any:
    """Replace NumPy's numbers and arrays by Python's own, and pandas's missing values by None, at any depth."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if str(getattr(value, "dtype", "")) == "datetime64[ns]":  # finer than Python's times, it would become a number
        value = value.astype("datetime64[us]")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name.tolist() if hasattr(name, "tolist") else name: builtin(each) for name, each in value.items()}
    return [builtin(each) for each in value] if isinstance(value, list | tuple) else value


def folded(name: str) -> str:
    """Normalize a name for comparison, ignoring case and the difference between spaces, `_` and `-`."""
    return _GAPS.sub(" ", unicodedata.normalize("NFKC", name).casefold()).strip()


def unused(name: str, taken: Iterable[str]) -> str:
    used = set(map(folded, taken))
    return name if folded(name) not in used else _numbered(name, 2, used)


def distinct(titles: Sequence[str]) -> list[str]:
    """Give each title a unique name. Every copy of a repeated title is numbered, so that a template must choose."""
    repeats, used = Counter(titles), set(map(folded, titles))
    names = []
    for position, title in enumerate(titles, 1):
        if not title:
            title = _numbered("column", position, used)
        elif repeats[title] > 1:
            title = _numbered(title, 1, used)
        used.add(folded(title))
        names.append(title)
    return names


def _numbered(name: str, first: int, used: Collection[str]) -> str:
    return next(each for number in count(first) if folded(each := f"{name}_{number}") not in used)
