"""The routes about models, their tokenizers, and custom tasks."""

from contextlib import AsyncExitStack
from typing import Literal, TypedDict

from fastapi import APIRouter, Request, Response

from headrace.event_loop import LARGE, SMALL, computed
from headrace.messages import Card, ModelKind, TaskCard, encode
from headrace.protocols.openai.bodies import DetokenizeBody, TokenizeBody
from headrace.protocols.openai.requests import conversation_of
from headrace.requests.chat_template import render
from headrace.requests.errors import ApiError, invalid
from headrace.requests.media import Attachments
from headrace.requests.models import ServedModel, check_ids, need_tokenizer
from headrace_gateway.gateway import Gateway
from headrace_gateway.openapi import Json, Model, ModelList, Text, Tokens, described
from headrace_gateway.outbox import Outbox
from headrace_gateway.routes.context import admit, read_as
from headrace_gateway.wire import Exchange, HungUp, Wire, json_response

router = APIRouter(tags=["models"])

MAX_DETOKENIZED = 1 << 19  # tokens, unless the model's context has more; one can be a hundred characters


class TaskList(TypedDict):
    object: Literal["list"]
    data: list[TaskCard]


@router.get("/v1/tasks", **described(TaskList))
async def list_tasks(request: Request) -> Response:
    """The custom tasks that workers have published, with the schemas of their inputs and outputs."""
    gateway, _ = admit(request)
    cards = await gateway.broker.custom.cards()
    return json_response({"object": "list", "data": [cards[name] for name in sorted(cards)]})


@router.get("/v1/models", **described(ModelList))
async def list_models(request: Request) -> Response:
    """Every model that has a worker or lately had one, the default one first."""
    gateway, _ = admit(request)
    served = await gateway.broker.served_models(gateway.settings.unlist_seconds)
    cards = [card for card in (await gateway.models.cards(fresh=True)).values() if card.model in served]
    ordered = sorted(cards, key=lambda card: (card.model != gateway.settings.model, card.kind != "text", card.model))
    return json_response({"object": "list", "data": [_model(card) for card in ordered]})


@router.get("/v1/models/{model:path}", **described(Model))
async def get_model(request: Request, model: str, kind: ModelKind | None = None) -> Response:
    """A model, which has to be of `kind` if that is given. The model `auto` is the default one."""
    gateway, _ = admit(request)
    return json_response(
        _model(await (gateway.models.card_of_kind(kind, model) if kind else gateway.models.card(model)))
    )


@router.post("/tokenize", **described(Tokens, TokenizeBody))
async def tokenize(request: Request) -> Response:
    """The tokens that the model would get for a prompt, or for messages."""
    gateway, _ = admit(request)

    async def conduct(wire: Wire) -> None:
        with wire.outbox() as outbox:
            async with AsyncExitStack() as room:
                await _tokenize(request, gateway, room, outbox)
            await wire.reply_from(outbox, json_response(b""))

    return Exchange(conduct)


async def _tokenize(request: Request, gateway: Gateway, room: AsyncExitStack, outbox: Outbox) -> None:
    """Write the reply a window of text at a time, since a list of millions of tokens would take too much memory."""
    body = await read_as(request, gateway.settings.max_body_bytes, TokenizeBody, room)
    if (body.prompt is None) == (body.messages is None):
        raise invalid("prompt", "the body needs either prompt or messages")
    card, tokenizer = await _with_tokenizer(gateway, body.model)
    text, chat, add_special = body.prompt or "", body.prompt is None, body.add_special_tokens
    if chat:
        conversation, attachments = (
            await computed(lambda: conversation_of(body), long=True),
            Attachments(gateway.settings),
        )
        await attachments.receive_inserts(conversation, card)
        open_reply = body.add_generation_prompt is not False
        text = (
            await computed(lambda: render(tokenizer, conversation, attachments, open_reply=open_reply), long=True)
        ).text
    windows = tokenizer.encode_windows(text, chat=chat, add_special=not chat if add_special is None else add_special)

    count = 0
    outbox.add(b'{"tokens":[')
    while (tokens := await computed(lambda: next(windows, None), long=len(text) > SMALL)) is not None:
        if tokens:
            outbox.add(b"," * (count > 0) + encode(tokens)[1:-1])
            count += len(tokens)
        if len(text) > LARGE and await request.is_disconnected():
            raise HungUp
    outbox.add(b'],"count":%d,"max_model_len":%d}' % (count, card.context))


@router.post("/detokenize", **described(Text, DetokenizeBody))
async def detokenize(request: Request) -> Response:
    gateway, _ = admit(request)
    async with AsyncExitStack() as room:
        body = await read_as(request, gateway.settings.max_body_bytes, DetokenizeBody, room)
        card, tokenizer = await _with_tokenizer(gateway, body.model)
        if len(body.tokens) > (limit := max(MAX_DETOKENIZED, card.context)):
            message = f"tokens has {len(body.tokens)} ids, and the limit is {limit}; send them in several requests"
            raise ApiError(413, message, param="tokens", code="body_too_large")

        def reply() -> Response:
            check_ids(body.tokens, card, "tokens")
            return json_response({"prompt": tokenizer.decode(body.tokens, keep_special=True)})

        return await computed(reply, long=len(body.tokens) > SMALL)


@router.get("/tokenizer_info", **described(Json))
async def tokenizer_info(request: Request, model: str | None = None) -> Response:
    """The model's special tokens and chat template."""
    gateway, _ = admit(request)
    found = await _with_tokenizer(gateway, model)
    vocabulary = found.tokenizer.vocabulary
    return json_response(
        {"bos_token": None, "eos_token": None, "pad_token": None, **vocabulary.special_tokens}
        | {"chat_template": vocabulary.chat_template, "model_max_length": found.card.context}
    )


async def _with_tokenizer(gateway: Gateway, name: str | None) -> ServedModel:
    card = await gateway.models.card(name)
    card = card if card.pooling else await gateway.models.card_of_kind("text", name)
    need_tokenizer(card, "model", "on this route ")
    return ServedModel(card, await gateway.models.tokenizer(card.tokenizer))


def _model(card: Card) -> Model:
    return {
        "id": card.model,
        "object": "model",
        "created": 0,
        "owned_by": "headrace",
        "kind": card.kind,
        "max_model_len": card.context,
    }
