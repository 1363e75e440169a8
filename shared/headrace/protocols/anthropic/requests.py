"""Turns Anthropic's request bodies into neutral chat requests. Their spellings end here."""

import json

from headrace.messages import Sampling
from headrace.protocols.anthropic.bodies import REFUSED, CountTokensBody, MessagesBody, MessagesTool, MessagesToolChoice
from headrace.protocols.anthropic.turns import messages_of
from headrace.protocols.openai.requests import identify
from headrace.protocols.parsing import fields_of, refuse_fields, typed
from headrace.requests.chat_template import continue_last_message
from headrace.requests.errors import invalid
from headrace.requests.request import ChatRequest, OutputFormat, Shape, Tool, ToolChoice

_PARAMS = {
    "template_variables": "chat_template_kwargs",
    "reasoning_effort": "thinking",
    "stop": "stop_sequences",
    "continues": "a last assistant message",
}
_LOW_BUDGET, _MEDIUM_BUDGET = 4096, 16_384  # tokens of thinking, below which the effort is that


def parse_message(data: bytes, kind: type[CountTokensBody], idempotency_key: str | None = None) -> ChatRequest:
    """Read the body of a message to create, or of one to count."""
    fields = fields_of(data)
    refuse_fields(fields, REFUSED)
    body = typed(fields, kind)
    messages, tools = messages_of(body), body.tools or []
    request = ChatRequest(
        kind="message",
        messages=messages,
        tools=[_tool(it, f"tools[{number}]") for number, it in enumerate(tools) if _is_custom(it)],
        tool_choice=_tool_choice(body.tool_choice or MessagesToolChoice("auto")),
        format=_format(body),
        reasoning_effort=_effort(body),
        template_variables=body.chat_template_kwargs or {},
        shape=Shape(chat=True, model="auto", skipped_tools=[it.name for it in tools if not _is_custom(it)]),
        params=_PARAMS,
    )
    if messages[-1].role == "assistant":
        continue_last_message(request)
    if isinstance(body, MessagesBody):
        _set_sampling(request, body)
    # The same fields can be a body for another route, which is another request.
    identify(request, body, fields | {"object": "message"}, idempotency_key, len(data), "msg_")
    request.model_is_alias = (body.model or "").startswith("claude-")
    return request


def _set_sampling(request: ChatRequest, body: MessagesBody) -> None:
    top_k = 1 if body.top_p == 0 else body.top_k  # a top_p of 0 leaves only the likeliest token
    stop = tuple(dict.fromkeys(filter(None, body.stop_sequences or ())))
    request.sampling = Sampling(max_tokens=0, top_p=body.top_p or 1.0, top_k=top_k or 0, stop=stop)
    request.given = frozenset(name for name, it in (("top_p", body.top_p), ("top_k", top_k)) if it is not None)
    request.max_tokens, request.cap_max_tokens = body.max_tokens, True
    request.temperature, request.stream, request.speculate = body.temperature, bool(body.stream), body.speculate


def _is_custom(tool: MessagesTool) -> bool:
    return tool.type in (None, "custom")


def _tool(tool: MessagesTool, param: str) -> Tool:
    if tool.input_schema is None:
        raise invalid(f"{param}.input_schema", f"{param} needs the field input_schema", "missing_required_parameter")
    examples = [f"Example input: {json.dumps(it, ensure_ascii=False)}" for it in tool.input_examples or ()]
    description = "\n".join(filter(None, [tool.description, *examples])) or None
    return Tool(tool.name, description, tool.input_schema, tool.strict, f"{param}.name")


def _tool_choice(choice: MessagesToolChoice) -> ToolChoice:
    if choice.type != "tool":
        parallel = False if choice.disable_parallel_tool_use else None
        return ToolChoice([] if choice.type == "none" else None, choice.type == "any", parallel)
    if choice.name is None:
        raise invalid("tool_choice", "tool_choice of type tool needs the field name", "missing_required_parameter")
    return ToolChoice([choice.name], required=True, parallel=False)


def _format(body: CountTokensBody) -> OutputFormat | None:
    if not (body.output_config and body.output_config.format):
        return OutputFormat("output_format", schema=body.output_format.schema) if body.output_format else None
    if body.output_format:
        raise invalid("output_format", "output_config.format and output_format both constrain the reply; send one")
    return OutputFormat("output_config.format", schema=body.output_config.format.schema)


def _effort(body: CountTokensBody) -> str:
    """Choose the reasoning effort.

    A model thinks only when it is asked to, as at Anthropic, because clients expect the text in the first block.
    """
    if body.thinking is None or body.thinking.type == "disabled":
        return "none"
    if body.output_config and body.output_config.effort:
        return "high" if body.output_config.effort in ("xhigh", "max") else body.output_config.effort
    budget = _LOW_BUDGET if body.thinking.budget_tokens is None else body.thinking.budget_tokens
    return "low" if budget < _LOW_BUDGET else "medium" if budget < _MEDIUM_BUDGET else "high"
