"""What happened to a request, and when. It has no prompt or answer, so an operator may read any tenant's."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, TypedDict

from headrace.broker.records import Event, State
from headrace.messages import Status
from headrace.protocols.openai.reply import usage
from headrace.requests.shape import shape_of
from headrace_gateway.answer.formats import Json


class Moment(TypedDict):
    """One event of a timeline. Later releases may add kinds."""

    time: float
    kind: str
    job: int | None
    worker: str | None


class Timeline(TypedDict):
    object: Literal["timeline"]
    id: str
    tenant: str
    status: Status
    created: float
    model: str
    tasks: dict[str, int]
    usage: Json | None
    warning: str | None
    events: list[Moment]


def timeline_of(state: State, events: Sequence[Event], warning: str | None) -> Timeline:
    request = state.request
    return {
        "object": "timeline",
        "id": request.id,
        "tenant": request.tenant,
        "status": state.status,
        "created": request.created,
        "model": shape_of(request).model,
        "tasks": dict(Counter(outline.task for outline in request.outlines)),
        "usage": usage(state.answer.usage) if state.answer else None,
        "warning": warning,
        "events": [{"time": it.time, "kind": it.kind, "job": it.job, "worker": it.worker or None} for it in events],
    }
