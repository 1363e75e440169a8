"""Holds any engine's tokens back at a chosen point, so that a fault lands exactly there and not by luck."""

import asyncio
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from headrace.messages import Chunk
from headrace_worker.engine.interface import Chunks, Dead, Engine, Generation
from rig.tokens import split

_NEVER = 1 << 30


class Token(NamedTuple):
    seed: int
    call: int
    choice: int
    position: int
    id: int


class Gate:
    """Shared through files by a test and one worker. It also records each token that passes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.trace = path.with_suffix(".trace")

    def hold(self, position: int, call: int = 0, hung: bool = False) -> None:
        """Let each choice have `position` tokens of this call. Meanwhile the engine looks slow, or else hung."""
        draft = self.path.with_suffix(".new")
        draft.write_text(json.dumps([call, position, hung]))
        draft.replace(self.path)

    def open(self) -> None:
        self.hold(_NEVER, _NEVER)

    def kill_engine(self) -> None:
        self.path.with_suffix(".dead").touch()

    def setting(self) -> tuple[tuple[int, int], bool]:
        call, position, hung = json.loads(self.path.read_text())
        return (call, position), hung

    def passed(self) -> list[Token]:
        lines = self.trace.read_text().split("\n")[:-1] if self.trace.exists() else []
        return [Token(*json.loads(line)) for line in lines]

    def positions(self) -> list[int]:
        return [token.position for token in self.passed()]


class GatedEngine:
    def __init__(self, engine: Engine, gate: Gate) -> None:
        self.gate = gate
        self.trace = gate.trace.open("a", buffering=1)
        self.held = 0
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, generation: Generation) -> Chunks:
        return _GatedChunks(self, generation, self._engine.generate(generation))

    def progress(self) -> int | None:
        if self.gate.path.with_suffix(".dead").exists():
            raise Dead("the engine could not recover from a failed step")
        if not self.held:
            return self._engine.progress()
        return 0 if self.gate.setting()[1] else time.monotonic_ns()

    def figures(self) -> dict[str, Any]:
        return {**self._engine.figures(), "held": self.held}


class _GatedChunks:
    def __init__(self, engine: GatedEngine, generation: Generation, chunks: Chunks) -> None:
        self._engine, self._generation, self._chunks = engine, generation, chunks
        self._unread: list[Chunk] = []
        self._positions = Counter({choice: len(tokens) for choice, tokens in generation.choices.items()})

    def __aiter__(self) -> "_GatedChunks":
        return self

    async def __anext__(self) -> Chunk:
        if not self._unread:
            self._unread += split(await anext(self._chunks))
        chunk = self._unread.pop(0)
        call, position = self._generation.call, self._positions[chunk.choice]
        self._engine.held += 1
        try:
            while (call, position) >= self._engine.gate.setting()[0]:
                await asyncio.sleep(0.02)
        finally:
            self._engine.held -= 1
        self._positions[chunk.choice] += 1
        print(
            [self._generation.sampling.seed, call, chunk.choice, position, (chunk.tokens or [None])[0]],
            file=self._engine.trace,
        )
        return chunk

    def close(self) -> None:
        self._chunks.close()
