"""Which columns a schema gives, and which answers they cannot hold."""

from datetime import date
from enum import Enum
from typing import Any, Literal

import pytest
from pydantic import BaseModel, RootModel

from headrace.tables.errors import InputError
from headrace.tables.forms import Labels, Probabilities, Records
from headrace.tables.schemas import properties
from headrace.tables.table import Outcome


class Mood(Enum):
    GLAD = "glad"


class Place(BaseModel):
    town: str
    floor: int | None


class Tree(BaseModel):
    children: list["Tree"]


class Review(BaseModel):
    stars: Literal[1, 2, 3] = 2
    mood: Mood | None
    price: int | float
    days: list[date]
    pair: tuple[int, int]
    home: Place
    past: list[Place]
    tree: Tree
    counts: dict[str, int]
    either: int | str
    anything: Any


def test_each_property_of_a_pydantic_model_gets_its_type() -> None:
    place = {"town": str, "floor": int}
    assert properties(Review.model_json_schema()) == {
        **{"stars": int, "mood": str, "price": float, "days": [date], "pair": [int], "home": place, "past": [place]},
        **{"tree": {"children": object}, "counts": object, "either": object, "anything": object},
    }
    assert properties(RootModel[Place | Tree].model_json_schema()) == place | {"children": object}
    assert properties(RootModel[list[Place]].model_json_schema()) == {}


def test_a_property_that_is_left_out_has_its_default_or_is_empty() -> None:
    assert Records(Review.model_json_schema()).values("{}")[1:3] == (2, None)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ('{"stars": 1', "is not valid: Expecting"),
        ('{"stars": "1"}', 'cannot hold "1"'),
        ('{"stars": 99999999999999999999}', "cannot hold 9999"),
        ('{"price": 1e999}', "cannot hold"),
        ('{"days": ["2026-02-30"]}', "out of range"),
    ],
)
def test_an_answer_that_its_columns_cannot_hold_fails_and_keeps_its_text(answer: str, cause: str) -> None:
    form = Records(Review.model_json_schema())
    text, stars, *_, error = form.cells(form.checked(Outcome(answer, "chat", "stop")))
    assert (text, stars, cause in error) == (answer, None, True)


def test_json_that_ran_out_of_tokens_fails_even_if_it_can_be_read() -> None:
    assert "cut short" in Records({"type": "integer"}).checked(Outcome("12", "chat", "length")).error


def test_a_new_column_is_numbered_only_if_the_input_or_a_usual_column_has_its_name() -> None:
    assert Probabilities(["-1", "1", "a", "A"]).names([])[2:6] == ["p_-1", "p_1", "p_a", "p_A"]
    form = Records({"properties": {name: {} for name in ("n", "n_2", "answer", "", "column")}})
    assert form.names(["N"])[:6] == ["answer", "n_3", "n_2", "answer_2", "column", "column_2"]


def test_a_label_that_was_cut_short_fails() -> None:
    checked = [Labels(["yes", "no"]).checked(Outcome(answer, "chat", "length")) for answer in ("ye", "no")]
    assert [bool(it.error) for it in checked] == [True, False]


def test_a_malformed_schema_is_refused() -> None:
    with pytest.raises(InputError, match="'int'"):
        Records({"properties": {"n": {"type": "int"}}})
