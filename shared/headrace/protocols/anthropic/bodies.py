"""Anthropic's request bodies. A null field counts as absent, and an unknown one is ignored.

/openapi.json is made from these classes, so their names and docstrings are public.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace.protocols.openai.bodies import MAX_STOP_STRINGS, BaseBody, Length, Share, Stop
from headrace.requests.request import Json

MAX_TOOLS = 512  # an agent with a few MCP servers has more than OpenAI's 128


class BlockSource(Struct):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[ContentBlock] | None" = None


class ContentBlock(Struct):
    """A block of any type. Each type reads the fields that it has at Anthropic."""

    type: str
    text: str | None = None
    thinking: str | None = None
    source: BlockSource | str | None = None
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | None" = None
    is_error: bool | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class MessagesTool(Struct):
    """One with a `type` other than custom is Anthropic's own, and is skipped."""

    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Length | None = None


class SchemaFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: SchemaFormat | None = None


class CountTokensBody(BaseBody, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[ContentBlock] | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: SchemaFormat | None = None  # the earlier name of output_config.format
    chat_template_kwargs: Json | None = None


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: Length
    stop_sequences: Annotated[list[Stop], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    temperature: Share | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    stream: bool | None = None
    speculate: bool | None = None


# Fields that would change the answer, each with the value at which it changes nothing.
REFUSED: Json = {"container": None, "mcp_servers": [], "thread": None, "compaction": None, "resumption": None}
REFUSED |= {"response_format": None, "reasoning_effort": None, "stop": [], "n": 1, "confidence": False}  # a chat's
