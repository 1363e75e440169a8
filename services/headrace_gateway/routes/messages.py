"""The routes of Anthropic's Messages API. A message is a request, and its id is that request's."""

from contextlib import AsyncExitStack, ExitStack
from typing import Literal, NotRequired, TypedDict

from fastapi import APIRouter, Request, Response

from headrace.event_loop import SMALL_JSON, computed
from headrace.protocols.anthropic.bodies import CountTokensBody, MessagesBody
from headrace.protocols.anthropic.reply import MessageReply
from headrace.protocols.anthropic.requests import parse_message
from headrace.requests.counting import count_tokens
from headrace.requests.fitting import fit_to_model
from headrace.requests.request import ChatRequest
from headrace_gateway.gateway import Gateway
from headrace_gateway.openapi import Json, described
from headrace_gateway.routes.completions import Delivery, accept, exchange
from headrace_gateway.routes.context import admit, read
from headrace_gateway.wire import Wire, json_response

router = APIRouter(prefix="/v1/messages", tags=["messages"])


class AssistantMessage(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[str, int]
    skipped_tools: NotRequired[list[str]]


class TokenCount(TypedDict):
    input_tokens: int


@router.post("", **described(AssistantMessage, MessagesBody, streams=True))
async def create_message(request: Request) -> Response:
    """Answer a conversation, or go on with its last message if that is the assistant's."""
    gateway, tenant = admit(request)

    async def queue(wire: Wire, room: AsyncExitStack, following: ExitStack) -> Delivery:
        parsed = await _parsed(request, gateway, MessagesBody, room)
        return await accept(request, parsed, MessageReply.of, tenant, wire, following)

    return exchange(tenant, queue)


@router.post("/count_tokens", **described(TokenCount, CountTokensBody))
async def count_message_tokens(request: Request) -> Response:
    """How many tokens the model would be given for this body."""
    gateway, _ = admit(request)
    async with AsyncExitStack() as room:
        parsed = await _parsed(request, gateway, CountTokensBody, room)
        return json_response({"input_tokens": await count_tokens(parsed, gateway.settings, gateway.models)})


async def _parsed(request: Request, gateway: Gateway, kind: type[CountTokensBody], room: AsyncExitStack) -> ChatRequest:
    data, key = await read(request, gateway.settings.max_body_bytes, room), request.headers.get("idempotency-key")
    parsed = await computed(lambda: parse_message(data, kind, key), long=len(data) > SMALL_JSON)
    await fit_to_model(parsed, gateway.models)
    return parsed
