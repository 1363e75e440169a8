"""Two workers in network namespaces of their own, joined by a link that the test cuts."""

import os
import shutil
import subprocess
from collections.abc import Iterator

import pytest

from rig.fleet import Fleet
from rig.stack import Process, wait_for

ADDRESSES = "192.0.2.1", "192.0.2.2"  # they exist only inside the two namespaces
PROMPTS = {stage: f"{stage}: " + "once upon a time " * 5 for stage in ("whole", "stopped", "reserved")}


def inside(holder: Process) -> list[str]:
    return ["nsenter", "--target", str(holder.pid), "--user", "--net", "--preserve-credentials"]


def ip(holder: Process, words: str) -> None:
    subprocess.run([*inside(holder), "ip", *words.split()], check=True, capture_output=True, text=True)


@pytest.fixture
def hosts(fleet: Fleet) -> Iterator[list[Process]]:
    """Each is a process that holds a namespace. The namespaces and the link end with them."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {', '.join(missing)}")
    isolated = ["unshare", "--map-root-user", "--net"]
    trial = subprocess.run([*isolated, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"cannot make a network namespace with a link: {trial.stderr.strip()}")

    def hold(command: list[str]) -> Process:
        holder = fleet.stack.run("namespace", [*command, "sh", "-c", "echo made; exec sleep infinity"])
        wait_for(lambda: "made" in holder.output, "a namespace")
        assert os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        return holder

    first = hold(isolated)
    both = [first, hold([*inside(first), "unshare", "--net"])]
    ip(first, f"link add wire type veth peer name wire netns {both[1].pid}")
    for holder, address in zip(both, ADDRESSES, strict=True):
        for words in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
            ip(holder, words)
    yield both
    for holder in both:
        holder.kill()


def test_a_partition_in_the_middle_of_a_move_changes_no_byte(fleet: Fleet, hosts: list[Process]) -> None:
    calm_worker = fleet.worker("calm")
    fleet.await_ready(calm_worker)
    calm = {stage: fleet.answer(fleet.submit(prompt)) for stage, prompt in PROMPTS.items()}
    calm_worker.terminate()
    sender, receiver = (
        fleet.worker(role, inside(holder), role=role, transfer_host=address, transfer_seconds=2)
        for role, holder, address in zip(("prefill", "decode"), hosts, ADDRESSES, strict=True)
    )
    fleet.await_ready(sender, receiver)
    handovers, _ = fleet.moves()

    sender.script.set(20)  # it cannot finish the job itself
    assert fleet.answer(fleet.submit(PROMPTS["whole"])) == calm["whole"]
    assert fleet.moves()[0] == handovers + 1

    # At "stopped" the receiver takes the lease, and the sender never hears so. At "reserved" both give up.
    for stage in ("stopped", "reserved"):
        receiver.script.set(stage=stage)
        request = fleet.submit(PROMPTS[stage])
        wait_for(receiver.script.reached, f"the move to reach {stage}")
        ip(hosts[1], "link set wire down")
        receiver.script.set()
        sender.script.set()
        assert fleet.answer(request) == calm[stage]
        fleet.await_empty(sender, receiver)
        sender.script.set(20)
        ip(hosts[1], "link set wire up")
    assert fleet.moves()[0] <= handovers + 2
