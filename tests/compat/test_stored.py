"""What each stored format's first release left in a data directory still opens whole, and its open work finishes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from compat import additions, opening
from compat.opening import digest_of
from headrace.messages import FORMAT
from rig.stack import Stack

HERE = Path(__file__).parent
# These stand for users' data, which nobody can edit or make again. Where a test fails, it is the code that must change.
FIXTURES = {
    "format-1": "354b4ecd904deb4041ca94952c8f38ed28c338ef08bd8404d96ecc654d9fdf3a",
    "format-1-additions": "8a08a86aa76abb28eb90e4f31fac2f4b9bb9654f92df9f6466340cb92a717e7a",
}


def lost(then: Any, now: Any, place: str = "") -> Iterator[str]:
    """What is no longer as it was. An object may have gained fields."""
    if isinstance(then, dict) and isinstance(now, dict):
        for name, value in then.items():
            yield from lost(value, now[name], f"{place}/{name}") if name in now else [f"{place}/{name} is missing"]
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from lost(*pair, f"{place}/{index}")
    elif then != now:
        yield f"{place} was {then!r}, and is {now!r}"


def test_each_format_has_its_fixture_untouched() -> None:
    assert FIXTURES.keys() >= {f"format-{number + 1}" for number in range(FORMAT)}, "see docs/compatibility.md"
    assert {name: digest_of(HERE / name) for name in FIXTURES} == FIXTURES


@pytest.mark.usefixtures("needs_redis")
@pytest.mark.parametrize("name", FIXTURES)
def test_it_reads_whole_and_its_open_work_is_done_once(name: str, stack: Stack) -> None:
    expected = json.loads((HERE / name / "expected.json").read_text(encoding="utf-8"))
    observe = additions.observe if name == additions.TARGET.name else opening.observe
    assert list(lost(expected, observe(HERE / name, stack))) == []
