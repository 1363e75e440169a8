"""The routes about models and their tokenizers."""

from fastapi import APIRouter, Request, Response

from headrace.event_loop import SMALL, computed
from headrace.messages import Card
from headrace.protocols.openai.bodies import DetokenizeBody, TokenizeBody
from headrace.protocols.openai.requests import conversation_of
from headrace.requests.chat_template import render
from headrace.requests.errors import invalid
from headrace.requests.media import Attachments
from headrace.requests.models import ServedModel, check_ids, need_tokenizer
from headrace_gateway.gateway import Gateway
from headrace_gateway.openapi import Json, Model, ModelList, Text, Tokens, described
from headrace_gateway.routes.context import admit, read_as
from headrace_gateway.wire import json_response

router = APIRouter(tags=["models"])


@router.get("/v1/models", **described(ModelList))
async def list_models(request: Request) -> Response:
    """Every model that a worker has loaded, the default one first."""
    gateway, _ = admit(request)
    cards = (await gateway.models.cards(fresh=True)).values()
    ordered = sorted(cards, key=lambda card: (card.model != gateway.settings.model, card.kind != "text", card.model))
    return json_response({"object": "list", "data": [_model(card) for card in ordered]})


@router.get("/v1/models/{model:path}", **described(Model))
async def get_model(request: Request, model: str) -> Response:
    gateway, _ = admit(request)
    return json_response(_model(await gateway.models.card(model)))


@router.post("/tokenize", **described(Tokens, TokenizeBody))
async def tokenize(request: Request) -> Response:
    """The tokens that the model would get for a prompt, or for messages."""
    gateway, _ = admit(request)
    body = await read_as(request, gateway.settings.max_body_bytes, TokenizeBody)
    if (body.prompt is None) == (body.messages is None):
        raise invalid("prompt", "the body needs either prompt or messages")
    model = await _with_tokenizer(gateway, body.model)
    conversation, attachments = conversation_of(body), Attachments(gateway.settings)
    await attachments.receive_inserts(conversation, model.card)

    def tokens_of() -> list[int]:
        if body.messages is None:
            return model.tokenizer.encode(body.prompt or "", add_special=body.add_special_tokens is not False)
        text = render(
            model.tokenizer, conversation, attachments, open_reply=body.add_generation_prompt is not False
        ).text
        return model.tokenizer.encode(text, add_special=bool(body.add_special_tokens))

    tokens = await computed(tokens_of, long=body.prompt is None or len(body.prompt) > SMALL)
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": model.card.context})


@router.post("/detokenize", **described(Text, DetokenizeBody))
async def detokenize(request: Request) -> Response:
    gateway, _ = admit(request)
    body = await read_as(request, gateway.settings.max_body_bytes, DetokenizeBody)
    model = await _with_tokenizer(gateway, body.model)
    check_ids(body.tokens, model.card, "tokens")
    text = await computed(lambda: model.tokenizer.decode(body.tokens, keep_special=True), long=len(body.tokens) > SMALL)
    return json_response({"prompt": text})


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
    model = await gateway.models.model(name)
    need_tokenizer(model.card, "model", "on this route ")
    return model


def _model(card: Card) -> Model:
    return {"id": card.model, "object": "model", "created": 0, "owned_by": "headrace", "max_model_len": card.context}
