"""Makes and opens the fixture of what release 0.2.0 added to format 1.

    PYTHONPATH=tests python -m compat.additions

It has packs, stored responses, vectors, checked replies, labels, drafts, callbacks, custom tasks, and a run's digests.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from compat.make import HELD, LONG, QUESTION, SHORT, Maker, chat, write
from compat.opening import OPEN, Api, Json, copy_of, digest_of, start_run, streamed, toy, work_of
from compat.toy import CENTURY, EMBEDDER, MODEL
from headrace import Client
from rig.deployment import ENDLESS_LEASE
from rig.receiver import SECRET, Receiver
from rig.stack import PATIENCE, Process, Stack, wait_for

TARGET = Path(__file__).with_name("format-1-additions")
RECEIVER = "127.0.0.1:14999"  # stored with the callbacks; no test takes a port below 15,000
HOOK = {"webhook_url": f"http://{RECEIVER}/hook", "webhook_secret": SECRET, "metadata": {"order": 7}}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}}


def make(stack: Stack, folder: Path) -> None:
    maker = Maker(stack, folder, webhook_hosts=RECEIVER, finished_max_bytes=0)
    worker = maker.worker(embedding_model=EMBEDDER)
    wait_for(lambda: maker.api.is_up() and len(maker.api.read("/v1/status")["models"]) == 2, "both cards")
    maker.ask("packed", prompt="Move me", metadata={"kept": True}, **SHORT)
    maker.ask("vectors", input=["weir", "mill"], model=EMBEDDER)
    maker.post(url="/v1/responses", json=response("turn:1", "Hi"))
    (folder / "run").mkdir()
    (folder / "run/rows.csv").write_text("thing\nriver\nmill\nriver\nsluice\n")
    assert start_run(stack, folder / "run", maker.api.url, "--limit", "2").wait() == 0
    wait_for(lambda: not maker.keys("request:*"), "the finished requests to move to packs")
    maker.aggregator.terminate()
    aggregator = toy(stack, "aggregator", retention_seconds=CENTURY, webhook_hosts=RECEIVER)

    maker.ask("owed", prompt="Call me", **HOOK, **SHORT)
    worker.gate.hold(HELD)
    flows = flows_worker(stack, "then")
    wait_for(lambda: maker.api.read("/v1/tasks")["data"], "the task's card")
    maker.submit("flow", task="relay", input=["weir", "mill"], **HOOK)
    maker.submit("draft", prompt="Describe a weir.", stream_draft=True, max_tokens=30)
    maker.submit("checked", messages=chat("JSON, please"), **SCHEMA, **LONG)
    maker.submit("vote", prompt=QUESTION + "\nC. chair", max_tokens=30)
    maker.post(url="/v1/responses", json=response("turn:2", "Go on", previous_response_id="turn:1", background=True))
    with Client(maker.api.url) as client:
        for id, shown in (("flow", len("Then: ") + HELD), ("draft", HELD)):
            chunks, seen = client.stream(id), ""
            while len(seen) < shown:
                seen += (chunk := next(chunks)).text + chunk.draft
    wait_for(lambda: len(maker.keys("journal:*")) >= 5, "the journals")
    for process in (worker, flows):
        process.kill()
    maker.submit("to-embed", input=["a", "bb", "ccc"], model=EMBEDDER, dimensions=2)
    maker.submit("labels", messages=chat("Yes?"), model=MODEL, guided_choice=["yes", "no"], confidence=True)
    aggregator.terminate()
    maker.gateway.kill()
    maker.save()


def response(name: str, text: str, **more: object) -> Json:
    length = 30 if more else 8
    return {"model": MODEL, "input": text, "request_id": name, "seed": 5, "max_output_tokens": length, **more}


def flows_worker(stack: Stack, era: str) -> Process:
    return toy(stack, "worker", env={"ERA": era}, tasks="custom", task_modules="compat.flows")


def observe(fixture: Path, stack: Stack) -> Json:
    """Note what clients see, first with only a gateway and then once the open work is done."""
    with copy_of(fixture) as copy, Receiver(port=int(RECEIVER.partition(":")[2])) as receiver:
        stack.redis(dir=copy / "data")
        stack.common |= {"data_dir": copy / "data", "lease_seconds": 4}
        gateway = stack.gateway(model=MODEL, webhook_hosts=RECEIVER).ready()
        with Api(gateway.url) as api, Client(gateway.url) as client:
            was_open = [id for id, status in api.statuses().items() if status in OPEN]
            sent = json.loads((fixture / "sent.json").read_text())
            stored = {
                "requests": {id: api.read(f"/v1/requests/{id}") for id in api.statuses()},
                "sent again": [api.post(**it).raise_for_status().json()["id"] for it in sent],
                "responses": [api.read(f"/v1/responses/turn:{it}") for it in ("1", "1/input_items", "2/input_items")],
                "tasks": client.tasks(),
                "timeline": [[it.kind, it.name] for it in client.timeline("flow")],
            }
            stack.aggregator(webhook_hosts=RECEIVER)
            stack.common["lease_seconds"] = ENDLESS_LEASE  # a takeover by accident would repeat work
            worker, _ = toy(stack, "worker", model=MODEL, embedding_model=EMBEDDER), flows_worker(stack, "now")
            run = start_run(stack, copy / "run", gateway.url)
            finished = {
                "results": {id: client.wait(id, PATIENCE).raw for id in was_open},
                "streams": {id: streamed(client, id) for id in ("flow", "draft")},
                "response": api.read("/v1/responses/turn:2")["output"],
                "run": {"exit": run.wait(), "output": (copy / "run/answers.csv").read_text()},
            }
            wait_for(lambda: len({it["id"] for it in receiver.events()}) == 2, "both callbacks")
            events = {it["data"]["id"]: [it["id"], it["type"], it["data"]] for it in receiver.events()}
            return {"stored": stored, "finished": finished | {"callbacks": events, "work": work_of(worker.gate)}}


def main() -> None:
    if TARGET.exists():
        sys.exit(f"{TARGET} exists, and a fixture is never made again")
    scratch = Path(tempfile.mkdtemp())
    print(f"Working in {scratch}, where the logs stay if this fails.")
    fixture = scratch / "fixture"
    with Stack(Path(tempfile.mkdtemp(dir=scratch))) as stack:
        make(stack, fixture)
    with Stack(Path(tempfile.mkdtemp(dir=scratch))) as stack:
        write(fixture / "expected.json", observe(fixture, stack))
    shutil.copytree(fixture, TARGET)
    shutil.rmtree(scratch)
    print(f'Add it to FIXTURES in test_stored.py: "{TARGET.name}": "{digest_of(TARGET)}"')


if __name__ == "__main__":
    main()
