"""Turns the body that creates a response, and the stored items that it refers to, into a neutral chat request."""

from typing import Protocol

import msgspec

from headrace.event_loop import SMALL_JSON, computed
from headrace.messages import encode
from headrace.protocols.openai.requests import identify, text_fields
from headrace.protocols.openai.responses.bodies import REFUSED, Item, ResponseBody, TextFormat
from headrace.protocols.openai.responses.items import messages_of
from headrace.protocols.openai.responses.tools import neutral_tools, standing, tool_choice_of
from headrace.protocols.parsing import fields_of, refuse_fields, typed
from headrace.requests.errors import ApiError, invalid, unsupported
from headrace.requests.fitting import fit_to_model
from headrace.requests.models import Models
from headrace.requests.request import ChatRequest, Json, OutputFormat

_PARAMS = {
    "messages": "input",
    "template_variables": "chat_template_kwargs",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "top_logprobs",
}


class History(Protocol):
    """Finds what a tenant's earlier responses have stored."""

    async def conversation(self, response: str) -> list[Item]:
        """The response's input, and then its output."""

    async def item(self, id: str, param: str) -> Item: ...


async def parse_response(
    data: bytes, models: Models, history: History | None, max_bytes: int, idempotency_key: str | None = None
) -> ChatRequest:
    """Read a body. With no `history`, as for a batch's row, it can refer to nothing and nothing of it is stored."""
    fields, body = await computed(lambda: _read(data), long=len(data) > SMALL_JSON)
    items = await _items(body, history)
    if history is None:
        body.store = body.background = False

    def convert() -> ChatRequest:
        kept = encode([*items.values()])
        if len(kept) > max_bytes:
            message = f"the conversation has {len(kept)} bytes with its stored items, and the limit is {max_bytes}"
            raise ApiError(413, f"{message}; begin a new one", param="input", code="body_too_large")
        request = _request(body, items)
        request.kind = "response"
        request.stored_input = b"" if body.store is False else kept
        # The same fields can be a body for another route, which is another request.
        identify(request, body, fields | {"object": "response"}, idempotency_key, max(len(data), len(kept)), "resp_")
        return request

    own = body.input if isinstance(body.input, list) else []
    refers = bool(body.previous_response_id) or any(item.kind == "item_reference" for item in own)
    request = await computed(convert, long=len(data) > SMALL_JSON or refers)
    await _fit_to_model(request, models)
    return request


def _read(data: bytes) -> tuple[Json, ResponseBody]:
    fields = fields_of(data)
    refuse_fields(fields, REFUSED)
    body = typed(fields, ResponseBody)
    if not (body.input or body.input == "" or body.previous_response_id or body.instructions):
        raise invalid("input", "the body needs input: a text, or some items", "missing_required_parameter")
    return fields, body


async def _items(body: ResponseBody, history: History | None) -> dict[str, Item]:
    """The whole conversation, by the place in the body that each item comes from."""

    def stored(param: str) -> History:
        if history is None:
            raise unsupported(param, "in a batch, whose rows cannot refer to stored responses; send the items")
        return history

    items = {}
    if body.previous_response_id:
        earlier = await stored("previous_response_id").conversation(body.previous_response_id)
        items = {f"previous_response_id[{number}]": item for number, item in enumerate(earlier)}
    own = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input or []
    for number, item in enumerate(own):
        param = f"input[{number}]"
        items[param] = await stored(param).item(item.id or "", param) if item.kind == "item_reference" else item
    return items


def _request(body: ResponseBody, items: dict[str, Item]) -> ChatRequest:
    tools, (choice, choice_shown) = standing(body.tools or ()), tool_choice_of(body)
    with_logprobs = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    request = ChatRequest(
        **text_fields(body, _PARAMS, (body.top_logprobs or 0) if with_logprobs else None),
        cap_max_tokens=True,
        messages=messages_of(body.instructions, items),
        tools=neutral_tools(tools),
        tool_choice=choice,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        template_variables=body.chat_template_kwargs or {},
    )
    if body.max_output_tokens is not None:
        request.max_tokens, request.params = body.max_output_tokens, _PARAMS | {"max_tokens": "max_output_tokens"}
    format, format_shown = _format(body.text.format if body.text else None)
    if format and request.format:
        raise invalid(format.param, f"{format.param} and {request.format.param} both constrain the reply; send one")
    request.format = format or request.format
    request.shape.chat = True
    request.shape.response = {
        "background": bool(body.background),
        "store": body.store is not False,
        "previous_response_id": body.previous_response_id,
        "instructions": body.instructions,
        "max_output_tokens": request.max_tokens,
        "tools": tools,
        "tool_choice": choice_shown,
        "parallel_tool_calls": choice.parallel is not False,
        "text": {"format": format_shown, "verbosity": "medium"},
        "truncation": "disabled",
        "temperature": body.temperature,
        "top_p": body.top_p,
        "top_logprobs": body.top_logprobs or 0,
        "metadata": body.metadata or {},
    }
    return request


def _format(asked: TextFormat | None) -> tuple[OutputFormat | None, Json]:
    """Read `text.format`. Returns it in neutral terms, and as the reply shows it."""
    if asked and asked.schema is not None:
        if asked.type == "text":
            raise invalid("text.format", "text.format has a schema, so its type must be json_schema")
        shown_as = msgspec.to_builtins(asked) | {"type": "json_schema", "name": asked.name}
        return OutputFormat("text.format", schema=asked.schema, strict=asked.strict), shown_as
    if asked is None or asked.type == "text":
        return None, {"type": "text"}
    if asked.type == "json_schema":
        raise invalid("text.format", "text.format of type json_schema needs a schema", "missing_required_parameter")
    return OutputFormat("text.format", schema={"type": "object"}), {"type": "json_object"}


async def _fit_to_model(request: ChatRequest, models: Models) -> None:
    """Put in the model and the effort that stand here, which the reply then shows."""
    card, tokenizer = await fit_to_model(request, models)
    request.shape.response["reasoning"] = {"effort": request.reasoning_effort, "summary": None}
    if tokenizer.thought and not card.stand_in:
        request.shape.reasoning_tokenizer = card.tokenizer
