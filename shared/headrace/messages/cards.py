"""The records that workers publish, so that a gateway can prepare requests for a model or task that it never loads."""

from collections.abc import Sized
from typing import Any, Literal

from msgspec import Struct, field

from headrace.messages.codec import FORMAT
from headrace.messages.jobs import DELEGATED, Sampling

ModelKind = Literal["text", "transcription", "speech", "embedding", "rerank"]


class Vocabulary(Struct, frozen=True, kw_only=True):
    """All that is needed to render and tokenize a prompt as the model's own tokenizer does."""

    tokenizer_json: str
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}  # bos_token, eos_token and the like, as templates name them
    format: int = FORMAT


class Tiling(Struct, frozen=True, kw_only=True):
    """How a model of the Idefics3 family cuts a picture into tiles."""

    longest: int  # pixels that the longer side is scaled to
    splits: bool
    resample: int  # Pillow's number for the filter
    tile: str  # the prompt's text for one tile, with {row} and {column}


class VisionConfig(Struct, frozen=True, kw_only=True):
    """How a model takes pictures, as far as is needed to count their tokens."""

    placeholder: str  # what the chat template writes for a picture
    whole: str  # the prompt's text for a picture that is not cut up
    token: int  # stands for one embedding
    tokens: int  # embeddings for that, or for one tile
    side: int  # of the square that the model is shown; 0 where any size makes the same tokens
    tiling: Tiling | None = None


class AudioConfig(Struct, frozen=True, kw_only=True):
    """How a model takes sound, as far as is needed to count its tokens."""

    placeholder: str  # what the chat template writes for a recording
    opening: str  # in its place come this, a mark for each embedding, and the closing
    mark: str
    closing: str
    token: int  # the mark's
    tokens: tuple[int, ...]  # embeddings for one second, for two, and so on up to the longest stretch


class PoolingConfig(Struct, frozen=True, kw_only=True):
    """How a model makes one vector of a text, as far as is needed to prepare the text and to shorten the vector."""

    dimensions: int  # 1 for a reranker
    normalized: bool = False  # its vectors have a length of one
    prompts: dict[str, str] = {}  # by name, such as "query": what to put before a text
    default_prompt: str | None = None  # one of those names


class Card(Struct, frozen=True, kw_only=True):
    """What a gateway knows of a model. A worker publishes it, and it outlives that worker."""

    model: str
    revision: str  # names the weights
    context: int  # the longest sequence that a worker can hold
    vocab_size: int
    eos_tokens: tuple[int, ...]
    tokenizer: str  # the digest of its Vocabulary
    engine: str
    fingerprint: str = ""  # equal among workers that give identical bytes; empty where that is not promised
    unsupported: tuple[str, ...] = ()  # fields of Sampling that the engine cannot honour
    vision: VisionConfig | None = field(default=None, name="sight")
    audio: AudioConfig | None = field(default=None, name="hearing")
    takes_schemas: bool = False  # it enforces a JSON Schema, though no grammar
    takes: tuple[str, ...] = ()  # fields of Sampling for a remote server, and "tools" and "template_variables"
    stand_in: bool = False  # the Vocabulary is not the model's: its tokens are the prompt's bytes
    kind: ModelKind = "text"
    languages: dict[str, str] = {}  # that it transcribes: code and name
    voices: tuple[str, ...] = ()
    sampling_defaults: dict[str, int | float] = {}  # fields of Sampling, as the checkpoint's authors set them
    pooling: PoolingConfig | None = None
    format: int = FORMAT

    def count(self, prompt: Sized) -> int:
        """Count the model's tokens in a prompt. With a stand-in vocabulary it is an estimate."""
        return -(-len(prompt) // 4) if self.stand_in else len(prompt)

    def lacks(self, sampling: Sampling) -> str | None:
        """Name a field that `sampling` uses and the engine cannot honour, if there is one."""
        plain = Sampling(max_tokens=sampling.max_tokens, grammar=DELEGATED if sampling.grammar == DELEGATED else None)
        return next((it for it in self.unsupported if getattr(sampling, it, None) != getattr(plain, it, None)), None)


class TaskCard(Struct, frozen=True, kw_only=True):
    """What a gateway knows of a custom task. A worker publishes it, and it outlives that worker."""

    name: str
    version: int
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]
    format: int = FORMAT
