"""`serve --workers MIN:MAX`: real child processes, under advice that the test gives."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

import psutil
import pytest
from pydantic import ValidationError

from headrace.broker.control import Drain, Overview
from headrace.messages import Wanted
from headrace.settings.common import ServeSettings
from headrace_cli.failure import Exit
from headrace_cli.serve.scaler import Scaler
from headrace_cli.serve.supervisor import Child, Supervisor
from rig.stack import until


class Fleet:
    """Stands for Redis and the controller. One worker runs anyway, and two are spare."""

    def __init__(self, supervisor: Supervisor, folder: Path) -> None:
        self.folder, self.controller, self.wanted, self.jobs = folder, "c", 0, 0
        self.draining: set[str] = set()
        script = f"echo $$ >>$0; test -e broken && exit {Exit.CANNOT_START:d}; exec sleep 600"
        spares = {name: Child(name, ["sh", "-c", script, name], cwd=folder) for name in ("w-2", "w-3")}
        self.scaler = Scaler(supervisor, self, "m", 1, spares)

    async def overview(self) -> Overview:
        advice = [Wanted(model="m", role="mixed", workers=self.wanted), Wanted(model="other", role="mixed", workers=9)]
        return Overview(self.controller, advice if self.controller else [], 0, 0)

    async def drain(self, name: str, on: bool = True) -> Drain:
        (self.draining.add if on else self.draining.discard)(name)
        return Drain(name=name, jobs=self.jobs, drained=not self.jobs)

    async def advise(self, wanted: int) -> None:
        self.wanted = wanted
        await self.scaler.adjust()
        await asyncio.sleep(0)  # a new child is spawned on its task's first turn

    async def pid(self, name: str) -> int:
        path = self.folder / name
        return int((await until(lambda: path.exists() and path.read_text().split(), f"{name} to start"))[-1])


def children() -> set[int]:
    return {child.pid for child in psutil.Process().children()}


@pytest.fixture
async def fleet(tmp_path: Path) -> AsyncIterator[Fleet]:
    before = children()
    with Supervisor() as supervisor:
        await supervisor.supervise([])
        yield (fleet := Fleet(supervisor, tmp_path))
        running = asyncio.create_task(fleet.scaler.run())
        await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])
    assert children() <= before


async def test_it_follows_the_advice_and_stops_a_worker_only_once_it_has_drained(fleet: Fleet) -> None:
    await fleet.advise(7)
    second, third = await fleet.pid("w-2"), await fleet.pid("w-3")

    fleet.controller = ""
    await fleet.advise(0)
    assert not fleet.draining

    fleet.controller, fleet.jobs = "c", 3
    await fleet.advise(0)
    assert fleet.draining == {"w-2", "w-3"} and {second, third} <= children()

    fleet.jobs = 0
    await fleet.advise(2)
    assert fleet.draining == {"w-3"} and {second, third} & children() == {second}

    (fleet.folder / "w-3").unlink()
    await fleet.advise(3)
    assert await fleet.pid("w-3") in children()


async def test_a_spare_that_cannot_start_is_left_out_for_a_while(
    fleet: Fleet, caplog: pytest.LogCaptureFixture
) -> None:
    (fleet.folder / "broken").touch()
    await fleet.advise(2)
    await until(lambda: "w-2 cannot start" in caplog.text, "the warning")
    before = children()
    await fleet.advise(2)
    assert children() == before


def test_workers_are_a_number_or_a_range() -> None:
    assert [ServeSettings(workers=it).worker_range for it in (0, "3", "1:4")] == [(0, 0), (3, 3), (1, 4)]
    for bad in ("4:2", "0:2", "1:", "-1", "1.5", "1:2:3"):
        with pytest.raises(ValidationError, match="MIN"):
            ServeSettings(workers=bad)
