"""Every name that a release has offered or stored is still there."""

from compat.surface import pinned, today
from headrace.messages import FORMAT


def test_no_released_name_is_gone() -> None:
    now, earlier = today(), tuple(f"format {number}:" for number in range(1, FORMAT))  # their fixtures answer for those
    gone = {owner: names - now[owner] for owner, names in pinned().items() if not owner.startswith(earlier)}
    assert {owner: sorted(names) for owner, names in gone.items() if names} == {}, "see docs/compatibility.md"
