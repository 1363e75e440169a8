"""Compiles generations' grammars away from the engine's thread, since a large one takes seconds."""

import asyncio
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from headrace_worker.engine.interface import Generation
from headrace_worker.engine.sampling.grammar import Grammar, Grammars


class Compiler:
    """Compiles grammars on a thread for each tenant and priority, so that no tenant waits for another's."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._threads: dict[tuple[int, str], ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, "grammar"))

    def compile(self, generation: Generation) -> asyncio.Future[Grammar]:
        """Start compiling a generation's grammar. Cancelling the future drops it, if its turn has not come."""
        assert generation.sampling.grammar
        thread = self._threads[generation.priority, generation.salt]
        return asyncio.wrap_future(thread.submit(self._grammars.compile, generation.sampling.grammar))

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown(wait=False, cancel_futures=True)
