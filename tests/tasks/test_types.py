"""The annotations of tasks and steps, in a module that postpones them."""

from __future__ import annotations

from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING

import pytest
from pydantic import BaseModel, Field, computed_field

import headrace
from headrace import TaskError, try_task

if TYPE_CHECKING:
    from decimal import Decimal

    from headrace import Context


class Customer(BaseModel, extra="forbid"):
    name: str = Field(validation_alias="fullName")
    town: str = Field("", serialization_alias="city")

    @computed_field
    def initial(self) -> str:
        return self.name[0]


ADA = Customer(fullName="Ada", town="Leeds")


def fetch(key: str, credit: Decimal | None = None) -> Customer:
    return ADA


async def fetch_later(key: str) -> Customer:
    return {"fullName": "Ada", "town": "Leeds"}


def begin_fetch(key: str) -> Awaitable[Customer]:
    return fetch_later(key)


class Directory:
    def __call__(self, key: str) -> Customer:
        return ADA


@pytest.mark.parametrize("step", [fetch, fetch_later, begin_fetch, partial(fetch, credit=1), Directory()])
def test_a_model_comes_back_whole_from_any_kind_of_step(step):
    @headrace.task("find")
    async def find(_: str, context: Context) -> Customer:
        found = await context.step(step)
        assert found == ADA
        return found

    assert try_task(find, "", crashes=True).output == ADA


def test_a_step_whose_result_has_no_json_type_is_not_run():
    ran = []

    def unknown(key) -> Decimal:
        ran.append(key)

    def unfit(key) -> Directory:
        ran.append(key)

    @headrace.task("run")
    async def run(name: str, context):
        await context.step({"unknown": unknown, "unfit": unfit}[name])

    for name in ("unknown", "unfit"):
        with pytest.raises(TaskError, match=f"the step {name} must return a pydantic or JSON type"):
            try_task(run, name)
    assert not ran
