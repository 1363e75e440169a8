"""Checks a job's finished choices against its schemas. The verdict is stored with them, so all readers agree."""

from functools import partial

import msgspec
from msgspec.structs import replace

from headrace.event_loop import Threads, work_for
from headrace.messages import SCHEMA_MISSED, Check, Result
from headrace.requests.events import ChoiceReader, End, Text, ToolCall
from headrace.requests.request import Forms
from headrace.schemas.check import mismatch

_threads = Threads("check", each=1, total=8)  # so that one tenant's slow schemas hold up only its own replies


async def checked(result: Result, check: Check, tenant: str) -> Result:
    """Return the result with an error on each choice that ended by itself and does not fit. Its text stays."""
    work_for(tenant)
    choices = []
    for choice in result.choices:
        reason = await _threads.run(partial(_mismatch_in, choice.text, check)) if choice.finish == "stop" else None
        choices.append(replace(choice, finish="error", error=f"{SCHEMA_MISSED}: {reason}") if reason else choice)
    return replace(result, choices=choices)


def _mismatch_in(text: str, check: Check) -> str | None:
    """Read a reply as its client will get it, and say what the first part that does not fit is."""
    reader = ChoiceReader(
        check.reader["thinking"], check.reader["calls"], (), msgspec.convert(check.reader["forms"], Forms)
    )
    events = reader.read(text, end=End("stop"))
    calls: list[tuple[str, list[str]]] = []
    for piece in (it for it in events if isinstance(it, ToolCall)):
        calls += [(piece.name, [])] if piece.name else []
        calls[piece.index][1].append(piece.arguments)
    for name, arguments in calls:
        if name not in check.tools:
            return f"it calls {name}, which is not among the tools"
        if reason := mismatch(check.tools[name], "".join(arguments)):
            return f"in the call of {name}, {reason}"
    if calls or check.schema is None:
        return None
    return mismatch(check.schema, "".join(it.text for it in events if isinstance(it, Text)))
