"""A streamed background response outlives its worker, its gateway and Redis."""

from collections.abc import Callable, Iterable
from typing import Any

import openai

from rig.deployment import SHORT_LEASE, Deployment
from rig.stack import PATIENCE
from rig.toy import CALLING, FORECAST, MODEL

TOOL: Any = {"type": "function", "name": "weather"}


def test_its_events_are_the_same_through_three_kills(deploy: Callable[..., Deployment]) -> None:
    deployment = deploy()
    gateways = deployment.gateway, deployment.stack.gateway(model=MODEL)
    worker = deployment.worker(hold=CALLING.index("ok that"), lease_seconds=SHORT_LEASE).ready()
    first, second = (
        openai.OpenAI(base_url=f"{it.ready().url}/v1", api_key="none", timeout=PATIENCE) for it in gateways
    )
    events: list[dict[str, Any]] = []

    def read(stream: Iterable[Any], until: str | None = None) -> None:
        for event in stream:
            events.append(event.to_dict())
            if until and events[-1].get("delta") == until:
                return

    with first, second:
        with first.responses.create(model=MODEL, input=FORECAST, tools=[TOOL], background=True, stream=True) as stream:
            read(stream, until=" me")
            worker.kill()
            worker = deployment.worker(hold=CALLING.index("dro"))
            read(stream, until=' "San')
            deployment.gateway.kill()
        id = events[0]["response"]["id"]
        with second.responses.retrieve(id, stream=True, starting_after=events[-1]["sequence_number"]) as stream:
            deployment.redis.restart().ready()
            worker.gate.open()
            read(stream)

        assert [it["sequence_number"] for it in events] == list(range(len(events)))
        assert [it.to_dict() for it in second.responses.retrieve(id, stream=True)] == events
        undisturbed = list(second.responses.create(input=FORECAST, tools=[TOOL], background=True, stream=True))
    assert [(it.type, getattr(it, "delta", None)) for it in undisturbed] == [
        (it["type"], it.get("delta")) for it in events
    ]
    message, call = events[-1]["response"]["output"]
    assert (message["content"][0]["text"], call["arguments"]) == ("Let me look that up.", '{"city": "San Pedro Sula"}')
