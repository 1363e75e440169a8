"""Real controllers over real workers."""

import sys
from typing import Any

from rig.deployment import PYTHONPATH
from rig.fleet import Fleet
from rig.stack import Process, flags, wait_for

PROMPTS = [f"{number}: " + "once upon a time " * 5 for number in range(8)]


def start_controller(fleet: Fleet) -> Process:
    command = [
        sys.executable,
        "-m",
        "rig.staged",
        "-",
        "controller",
        *flags(fleet.stack.common),
    ]  # for quick heartbeats
    return fleet.stack.run("controller", command, env={"PYTHONPATH": PYTHONPATH})


def in_charge(fleet: Fleet) -> list[Any]:
    return [it["id"] for it in fleet.client.status()["controllers"] if it["in_charge"]]


def test_a_controller_evens_out_workers_and_a_spare_takes_over(fleet: Fleet) -> None:
    first, busy = start_controller(fleet), fleet.worker("busy")
    fleet.await_ready(busy)
    calm = fleet.answer(fleet.submit(PROMPTS))
    leader = wait_for(lambda: in_charge(fleet), "a controller to be in charge")
    spare, (_, migrations) = start_controller(fleet), fleet.moves()

    busy.script.set(20)
    request = fleet.submit(PROMPTS)
    wait_for(lambda: fleet.member(busy).load.jobs == 8, "one worker to have all the jobs")
    free = fleet.worker("free")
    free.script.set(20)
    wait_for(lambda: fleet.moves()[1] == migrations + 4, "half of the jobs to move")
    wait_for(lambda: len(fleet.client.status()["controllers"]) == 2, "the spare")
    assert in_charge(fleet) == leader
    assert fleet.client.status()["wanted"] == [{"model": fleet.model, "role": "mixed", "workers": 1}]

    first.terminate()
    wait_for(lambda: in_charge(fleet) not in ([], leader), "the spare to take over")
    assert [fleet.member(worker).load.jobs for worker in (busy, free)] == [4, 4]
    spare.terminate()
    assert fleet.client.status()["wanted"] == []
    for worker in (busy, free):
        worker.script.set()
    assert fleet.answer(request) == calm
