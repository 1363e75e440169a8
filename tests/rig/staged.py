"""`python -m rig.staged FILE worker FLAGS`: the real worker, which a test stops at a token or at a move's stage."""

import asyncio
import json
import sys
import time
from pathlib import Path
from typing import Any

# As the receiver meets them: it has reserved pages; the first have come; the sender has stopped; it has the lease.
STAGES = ("reserved", "copying", "stopped", "leased")
_NEVER = 1 << 30


class Script:
    """Shared through files by a test and one worker."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reached = path.with_suffix(".reached")

    def set(self, tokens: int = _NEVER, stage: str = "", step_seconds: float = 0) -> None:
        """Each choice stands still once it has `tokens`, and a move to this worker at `stage`; "full" declines it."""
        draft = self.path.with_suffix(".new")
        draft.write_text(json.dumps({"tokens": tokens, "stage": stage, "step_seconds": step_seconds}))
        self._reached.unlink(missing_ok=True)
        draft.replace(self.path)

    def get(self, name: str) -> Any:
        return json.loads(self.path.read_text())[name]

    def reached(self) -> bool:
        return self._reached.exists()

    async def passing(self, stage: str) -> None:
        if self.get("stage") == stage:
            self._reached.touch()
        while self.get("stage") == stage:
            await asyncio.sleep(0.01)


def main() -> None:
    from headrace.service import Heartbeat
    from headrace_cli.main import main as headrace
    from headrace_worker.engine.paged.core import PagedCore
    from headrace_worker.migration.wire import Channel, Cut, Message, Pages, Reply

    script = Script(Path(sys.argv[1]))
    step, send, receive, make_heartbeat = PagedCore.step, Channel.send, Channel.receive, Heartbeat.__init__

    def limited_step(core: PagedCore, exchange: Any) -> bool:
        limit = script.get("tokens")
        held = [it for it in core.scheduler.sequences if it.generated >= limit and not it.paused]
        for sequence in held:
            sequence.paused = True
        time.sleep(script.get("step_seconds"))
        stepped = step(core, exchange)
        for sequence in held:
            sequence.paused = False
        return stepped

    async def staged_receive(channel: Any) -> tuple[Message, bytes]:
        message, payload = await receive(channel)
        channel.cut = isinstance(message, Cut)
        if isinstance(message, Pages):
            await script.passing("copying")
        elif channel.cut:
            await script.passing("stopped")
        return message, payload

    async def staged_send(channel: Any, message: Message, *payload: Any) -> None:
        if isinstance(message, Reply) and script.get("stage") == "full":
            message = Reply("it has no room for the pages")
        if isinstance(message, Reply) and not message.refusal:
            await script.passing("leased" if channel.cut else "reserved")
        await send(channel, message, *payload)

    def quick_heartbeat(heartbeat: Heartbeat, *arguments: Any) -> None:
        make_heartbeat(heartbeat, *arguments)
        heartbeat.interval = 0.05

    PagedCore.step, Channel.send, Channel.receive = limited_step, staged_send, staged_receive
    Heartbeat.__init__ = quick_heartbeat
    headrace(sys.argv[2:])


if __name__ == "__main__":
    main()
