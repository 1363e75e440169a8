"""What is asked of every row of a table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.client.bulk.template import Template
from headrace.client.parts import Detail
from headrace.registry import text_tasks
from headrace.tables.errors import InputError
from headrace.tables.forms import Labels, Probabilities, Records, Vectors
from headrace.tables.schemas import ColumnType, properties
from headrace.tables.table import PROMPT_COLUMNS, Form, Table

Settings = dict[str, Any]

SAMPLING = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "seed", "stop"),
)
# These settings act only through the rows' requests. Any other one says which model answers.
_IN_REQUESTS = {
    *("input", "template", "system", "choices", "confidence", "schema", "task", "image", "video", "audio", "detail"),
    *("embed", "dimensions", "prompt_name", "reasoning_effort", *SAMPLING),
}


@dataclass
class Question:
    template: str | None = None
    system: str | None = None
    choices: list[str] | None = None
    confidence: bool = False
    schema: dict[str, Any] | None = None
    validate: Callable[[str], object] | None = None  # a further check of each answer to the schema
    task: str | None = None
    card: Mapping[str, Any] | None = None  # of a custom task, as /v1/tasks has it
    model: str | None = None
    remote: bool = True  # False for a run's own stack, which has only one model
    sampling: dict[str, Any] = field(default_factory=dict)
    media: list[tuple[str, str]] = field(default_factory=list)  # ("image", column) for --image COLUMN, and so on
    media_folder: Path = Path()
    detail: Detail | None = None
    embed: str | None = None  # a column, or a template
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = False

    def check(self) -> None:
        """Raise InputError for options that do not go together."""
        task, kinds = self.task, [kind for kind, _ in self.media]
        if self.choices and self.schema is not None:
            raise InputError("give --choices or --schema, but not both")
        if (self.choices or self.schema is not None) and task not in (None, "chat", "completion"):
            raise InputError(f"--task {task} gives answers of its own form; leave out --choices and --schema")
        if self.confidence and not self.choices:
            raise InputError("--confidence gives the probability of each label, so it needs --choices")
        if self.needs_chat and task not in (None, "chat"):
            raise InputError(f"{'--system' if self.system else '--confidence'} needs a chat; leave out --task {task}")
        if task == "transcription" and (kinds != ["audio"] or self.template is not None):
            raise InputError("--task transcription takes one --audio COLUMN, and no other media or template")
        if kinds and task not in (None, "chat", "transcription"):
            raise InputError(f"--task {task} takes only text; leave it out, or --{kinds[0]}")

    @property
    def is_custom(self) -> bool:
        return self.task not in (None, *text_tasks(), "transcription")

    @property
    def input_types(self) -> dict[str, ColumnType]:
        """The properties of a custom task's input."""
        return properties(self.card["input_schema"]) if self.card else {}

    def choose_card(self, cards: Sequence[Mapping[str, Any]]) -> None:
        """Find the custom task among those that exist, or raise InputError."""
        self.card = next((card for card in cards if card["name"] == self.task), None)
        if self.card is None:
            names = ", ".join([*text_tasks(), "transcription", *(card["name"] for card in cards)])
            raise InputError(f"--task is {self.task!r}; choose among {names}")

    @property
    def needs_chat(self) -> bool:
        return bool(self.system or self.confidence)

    @property
    def wanted(self) -> Sequence[str]:
        """The columns that the prompts are made from, by which a reader recognizes the header."""
        if self.embed:
            return Template(self.embed, may_be_fixed=True).names or [self.embed]
        if self.input_types:
            return list(self.input_types)
        files = [column for _, column in self.media]
        names = PROMPT_COLUMNS if self.template is None else Template(self.template, may_be_fixed=bool(files)).names
        return [*names, *files]

    def form(self) -> Form:
        if self.embed:
            return Vectors(self.dimensions or 1)
        if self.card and properties(self.card["output_schema"]):
            return Records(self.card["output_schema"])
        if self.choices:
            return (Probabilities if self.confidence else Labels)(self.choices)
        return Form() if self.schema is None else Records(self.schema, self.validate)

    def settings(self, table: Table, model: Settings) -> Settings:
        """Collect everything that decides the answers. A run resumes only if all of it is unchanged."""
        shared: Settings = {"template": self.template, "choices": self.choices, "schema": self.schema}
        shared |= {"task": self.task, "system": self.system or None, "confidence": self.confidence or None}
        if self.card:
            shared["task_version"] = self.card["version"]
        if self.embed:  # --truncate changes no vector, and only decides whether a row fails
            shared |= {"embed": self.embed, "dimensions": self.dimensions, "prompt_name": self.prompt_name}
        media = {kind: [column for its, column in self.media if its == kind] for kind, _ in self.media}
        return {"input": table.digest, **shared, **media, "detail": self.detail, **model, **self.sampling}


def changes(before: Settings, now: Settings) -> list[str]:
    """Name the settings that differ."""
    if not (now["model"] and before["model"]):  # a server whose model was still loading could not name it
        before["model"] = now["model"] = now["model"] or before["model"]
    return [name for name in before | now if before.get(name) != now.get(name)]


def is_same_model(before: Settings, now: Settings) -> bool:
    return _IN_REQUESTS.issuperset(changes(before, now))
