"""The tasks and engines that exist. Raise a task's version when it would replay an old journal differently."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class Task:
    version: int
    needs_model: bool = True


# Each is the function `run` in headrace_worker/tasks/NAME.py.
TASKS = {
    "graph": Task(1, needs_model=False),
    "mmlu": Task(1),  # options: method ("vote" or "score")
    "infobench": Task(1),  # options: refine
    "chat": Task(1),
    "completion": Task(1),
}
# Each of these has a model of its own, whose card is of the task's kind.
AUDIO_TASKS = {
    "transcription": Task(1),  # options: language, prompt
    "speech": Task(1),  # options: voice, format, speed
}
ALL_TASKS = TASKS | AUDIO_TASKS

# Each is a function in headrace_worker/engine/ that makes an Engine from an EngineConfig.
ENGINES = {
    "auto": "loading.factory:load_engine",
    "paged": "loading.factory:load_engine",
    "windowed": "loading.factory:load_engine",
    "remote": "remote.engine:load_remote",
}

if TYPE_CHECKING:
    TaskName = str
    EngineName = str
else:  # for validators and schemas, which read annotations
    TaskName = Literal[*TASKS]
    EngineName = Literal[*ENGINES]
