import pytest

from rig.wordings import wording
from rig.wordings.marking import is_right, mark

TWO = {"weights": ["3", "4.5"], "paths": [{"path": [0, 1, 2], "weight": "3"}, {"path": [0, 2], "weight": "4.5"}]}


def test_nearly_every_wording_is_solved_and_none_is_answered_wrongly() -> None:
    rows = list(map(wording, range(400)))
    marks = [(row, *mark(row)) for row in rows]
    assert [(row["prompt"], text) for row, outcome, text in marks if outcome == "wrong"] == []
    solved = [outcome == "solved" for row, outcome, _ in marks if not row["trap"]]
    assert sum(solved) >= 0.95 * len(solved)


@pytest.mark.parametrize(
    ("text", "gold", "right"),
    [
        ("submit_paths(paths=[[0, 1, 2], [0, 2]], weights=[3, 4.50])", TWO, True),
        ("submit_paths(paths=[[0, 2], [0, 1, 2]], weights=[3, 4.5])", TWO, False),
        ('[{"path": [0, 1, 2], "cost": 3}]', TWO, False),
        ("They are:\n1. 0 -> 1 -> 2 with a total weight of 3\n2. 0 -> 2 with a total weight of 4.5", TWO, True),
        ("The shortest path from A to B is A -> B with a length of 1.", {"weight": 1}, True),
        ("The shortest path from A to B is A -> B with a length of 1.", {"weight": None}, False),
        ("The shortest path from A to B is A -> B with a length of 1.", {"negative_cycle": True}, False),
        ("The shortest path from A to B is A -> B with a length of 1.", {}, False),
        ("There is no path from A to B.", {"reachable": False}, True),
        ("Yes.", {"reachable": False}, False),
        ("Yes.", {"weight": 1}, False),
    ],
)
def test_marking_is_strict_in_value(text: str, gold: dict, right: bool) -> None:
    assert is_right(text, gold) == right
