"""One line of a diagnosis, and helpers for its wording. The plain install imports this, so it needs no library."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    level: Level  # a problem loses work or leaves it unanswered; a warning costs speed, or may become one
    topic: str
    text: str
    remedy: str = ""  # empty only where all is well


def size(count: float) -> str:
    """Format a number of bytes, in the binary units of --kv-cache-mb."""
    megabytes = count / (1 << 20)
    return f"{megabytes / 1024:.1f} GB" if megabytes >= 1024 else f"{megabytes:.{0 if megabytes >= 10 else 1}f} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Iterable[str], most: int = 4) -> str:
    """List the first few names, so that they fit a line however large the fleet."""
    unique = sorted(set(names))
    return ", ".join(unique[:most]) + f" and {len(unique) - most} more" * (len(unique) > most)


def install(extra: str) -> str:
    """Advise how to get an extra. pip adds it to the installed Headrace, whether from a wheel, git or a folder."""
    return f"""install Headrace with its "{extra}" extra: pip install 'headrace[{extra}]'"""
