"""The body that creates a response. /openapi.json is made from these classes, so their names are public."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace.protocols.openai.bodies import MAX_TOOLS, NOT_OFFERED, Alternatives, Body, Effort, Length
from headrace.requests.request import Json

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class ItemPart(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None


class Item(Struct, omit_defaults=True):
    """A message, a thought, a function's call or its output, or a reference to an item of a stored response."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    output: str | list[ItemPart] | None = None

    @property
    def kind(self) -> str:
        """Its type, which a message or a reference may leave out."""
        return self.type or ("item_reference" if self.id and not (self.role or self.content) else "message")


class ResponseTool(Struct):
    """A function, or a namespace of functions. A tool of any other type is skipped."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    tools: "list[ResponseTool] | None" = None


class ResponseToolChoice(Struct):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ResponseTool] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: Effort | None = None


class ResponseBody(Body, kw_only=True):
    input: str | list[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    background: bool | None = None
    max_output_tokens: Length | None = None
    tools: Annotated[list[ResponseTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None
    metadata: Metadata | None = None
    chat_template_kwargs: Json | None = None


# The fields that are refused, each with the value at which it changes nothing.
REFUSED: Json = NOT_OFFERED | {
    "conversation": None,
    "prompt": None,
    "context_management": [],
    "messages": None,
    "response_format": None,
    "reasoning_effort": None,
    "logprobs": False,
    "confidence": False,
    "continue_final_message": False,
    "add_generation_prompt": True,
    "modalities": ["text"],
    "audio": None,
    "task": "chat",
    "n": 1,
}
