"""The tasks and engines that exist.

Settings and the light client's CLI read this module, so it imports only the standard library. It names code by import
path, and each service resolves only the part that it runs.
"""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

Capability = Literal["generate", "transcribe", "speak", "embed", "score"]

TASK_NAME = r"[A-Za-z][A-Za-z0-9_.-]{0,63}"
CUSTOM = "custom"  # in --tasks, stands for every task that users' modules define
ENTRY_POINTS = "headrace.tasks"  # the group under which a package names its modules of tasks


@dataclass
class Options:
    """The base of a task's own settings. Their fields are stored in `Job.options`, except those that are None."""


@dataclass(frozen=True)
class Task:
    name: str
    _: KW_ONLY
    version: int = 1  # raise it when the task would replay an old journal differently
    run: str  # `async (job, context) -> Result`, on a worker; it takes no context if the task needs no engine
    prepare: str = "headrace.requests.tasks:prepare_default"  # `(builder, prompt)`, on a gateway; it adds the jobs
    needs: Capability | None = "generate"  # of an engine
    options: type[Options] = Options
    takes: tuple[
        Literal["token_ids", "messages", "input"], ...
    ] = ()  # the kinds of prompt that it handles besides text
    verbatim: bool = False  # it answers with the model's own output, so logprobs, echo and formats apply
    streams: bool = True  # clients may see its text before it ends; if not, a later version can start its jobs again
    input_schema: dict[str, Any] | None = None  # of a custom task


TASKS: dict[str, Task] = {}


def register(*tasks: Task) -> None:
    for task in tasks:
        if TASKS.setdefault(task.name, task) != task:
            raise ValueError(f"there already is a task {task.name!r}; choose another name")


def tasks_needing(*needs: Capability | None) -> list[str]:
    return [name for name, task in TASKS.items() if task.needs in needs]


def text_tasks() -> list[str]:
    """The tasks that a completion can name: all but those that need a model of another kind."""
    return tasks_needing(None, "generate")


def pooling_tasks() -> list[str]:
    return tasks_needing("embed", "score")


# For each kind of model that does not generate text, the setting that names one. Its task has the kind's name.
MODEL_SETTINGS = {
    "transcription": "speech_model",
    "speech": "voice_model",
    "embedding": "embedding_model",
    "rerank": "rerank_model",
}
MODEL_FLAGS = {kind: f"--{name.replace('_', '-')}" for kind, name in MODEL_SETTINGS.items()}


@dataclass
class MmluOptions(Options):
    method: Literal["vote", "score"] = "vote"
    now: str | None = None  # the time of acceptance, for chat templates that print the date


@dataclass
class InfobenchOptions(Options):
    refine: bool = True
    draft: bool | None = None  # stream the draft
    now: str | None = None  # the time of acceptance, for chat templates that print the date


@dataclass
class ChatOptions(Options):
    gaps: list[str] | None = None  # the marks in `Job.text` that the worker replaces with transcripts
    longest: int | None = None  # the most tokens that the prompt may have after that
    escaped: str | None = None  # `Job.text`, with the client's markers escaped; only where that differs
    labels: list[str] | None = None  # to score, in place of generating; `Sampling.forced` has their tokens


@dataclass
class TranscriptionOptions(Options):
    language: str | None = None  # a code; without one the model detects it
    prompt: str | None = None


@dataclass
class SpeechOptions(Options):
    voice: str
    format: str
    speed: float | None = None
    thinking: str | None = None  # with the next two, how to find the words to speak in a chat's answer; see `Shape`
    calls: str | None = None
    forms: dict[str, object] | None = None


@dataclass
class PoolingOptions(Options):
    first: int  # the index of the job's first passage within the request
    dimensions: int | None = None


@dataclass
class CustomOptions(Options):
    defaults: dict[str, Any]  # fields of the request, for the task's own chats and completions
    settings: dict[str, Any]  # of the gateway, by which those are checked and prepared


register(
    Task("graph", run="headrace_worker.tasks.graph:run", needs=None, takes=("input",)),
    Task(
        "mmlu",
        version=3,
        run="headrace_worker.tasks.mmlu:run",
        prepare="headrace.requests.tasks:prepare_mmlu",
        options=MmluOptions,
        streams=False,
    ),
    Task(
        "infobench",
        version=2,
        run="headrace_worker.tasks.infobench:run",
        prepare="headrace.requests.tasks:prepare_infobench",
        options=InfobenchOptions,
        streams=False,
    ),
    Task(
        "chat",
        run="headrace_worker.tasks.generation:chat",
        prepare="headrace.requests.generation:prepare_chat",
        options=ChatOptions,
        takes=("messages",),
        verbatim=True,
    ),
    Task(
        "completion",
        run="headrace_worker.tasks.generation:completion",
        prepare="headrace.requests.generation:prepare_completion",
        takes=("token_ids",),
        verbatim=True,
    ),
    Task(
        "transcription",
        run="headrace_worker.tasks.transcription:run",
        prepare="headrace.requests.tasks:prepare_transcription",
        needs="transcribe",
        options=TranscriptionOptions,
    ),
    Task(
        "speech",
        run="headrace_worker.tasks.speech:run",
        prepare="headrace.requests.tasks:prepare_speech",
        needs="speak",
        options=SpeechOptions,
    ),
    Task(
        "embedding",
        run="headrace_worker.tasks.pooling:run",
        prepare="headrace.requests.pooling:prepare_embedding",
        needs="embed",
        options=PoolingOptions,
    ),
    Task(
        "rerank",
        run="headrace_worker.tasks.pooling:run",
        prepare="headrace.requests.pooling:prepare_rerank",
        needs="score",
        options=PoolingOptions,
    ),
)

# Each is a function in headrace_worker/engine/ that makes an Engine from an EngineConfig.
ENGINES = {
    "auto": "loading.factory:load_engine",
    "paged": "loading.factory:load_engine",
    "windowed": "loading.factory:load_engine",
    "remote": "remote.engine:load_remote",
}

if TYPE_CHECKING:
    EngineName = str
else:  # pydantic reads the allowed values from the annotation
    EngineName = Literal[*ENGINES]
