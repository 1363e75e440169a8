"""The models that workers have published: their cards and tokenizers, cached."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from headrace.broker import Broker
from headrace.catalog import AUDIO_TASKS
from headrace.messages import Card, ModelKind
from headrace.requests.errors import ApiError, invalid, shown
from headrace.tokenizer import Tokenizer

_FRESH_SECONDS = 5.0  # a notice ends it sooner; this covers one that was lost
_TOKENIZERS = 16
_OPENAI_AUDIO = ("whisper-1", "tts-1", "gpt-")  # how OpenAI's names begin; each stands for the default model
_AUDIO_FLAGS = {"transcription": "--speech-model", "speech": "--voice-model"}
_ROUTES = {"text": "/v1/chat/completions", "transcription": "/v1/audio/transcriptions", "speech": "/v1/audio/speech"}


@dataclass(frozen=True)
class ServedModel:
    card: Card
    tokenizer: Tokenizer


class Models:
    def __init__(self, broker: Broker, default: str | None) -> None:
        self._broker = broker
        self._default = default
        self._cards: dict[str, Card] = {}
        self._good_until = 0.0
        self._changes = 0
        self._tokenizers: dict[str, Tokenizer] = {}
        self._loading = asyncio.Lock()
        self._changed = asyncio.Event()

    def changed(self) -> None:
        self._good_until = 0
        self._changes += 1
        self._changed.set()

    async def keep_warm(self) -> None:
        """Loads a new model's tokenizer before its first prompt needs it."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            with suppress(Exception):  # the prompt that needs it tries again, and has someone to tell
                for card in list((await self.cards()).values())[:_TOKENIZERS]:
                    await self.tokenizer(card.tokenizer)

    async def cards(self, fresh: bool = False) -> dict[str, Card]:
        if not fresh and time.monotonic() < self._good_until:
            return self._cards
        changes, cards = self._changes, await self._broker.cards()
        if changes == self._changes:
            self._cards, self._good_until = cards, time.monotonic() + _FRESH_SECONDS
        return cards

    async def model(self, name: str | None) -> ServedModel:
        """The model of this name, or with none the default one."""
        card = _of_kind(await self.card(name), "text")
        return ServedModel(card, await self.tokenizer(card.tokenizer))

    async def card(self, name: str | None) -> Card:
        name = self._default if name in (None, "", "auto") else name
        cards = await self.cards()
        if (name not in cards) if name else not any(card.kind == "text" for card in cards.values()):
            cards = await self.cards(fresh=True)
        if name in cards:
            return cards[name]
        cards = {model: card for model, card in cards.items() if card.kind == "text"}
        if not name and len(cards) == 1:
            return next(iter(cards.values()))

        workers = [
            member for member in await self._broker.members() if member.model and not member.tasks.keys() & AUDIO_TASKS
        ]
        if not name and cards:  # a card outlives its workers, so one that has some goes first
            return cards[min(cards.keys() & {worker.model for worker in workers} or cards)]
        loading = sorted(worker.model for worker in workers if name in (None, worker.model))
        if loading:
            message = f"the model {loading[0]} is still loading; graph prompts work meanwhile"
        elif not name or name == self._default:
            message = f"the model{f' {name}' if name else ''} is still loading, or no worker has been started for it"
        else:
            known = ", ".join(sorted(cards)) or "none yet"
            message = f"there is no model {shown(name)}; the models are: {known}"
            raise ApiError(404, message, param="model", code="model_not_found")
        raise ApiError(503, message, code="model_loading", headers={"Retry-After": "5"})

    async def audio_card(self, kind: ModelKind, name: str | None, param: str = "model") -> Card:
        """The model of this name, or the default one of its kind. `param` is the field that needs it."""
        cards = await self.cards()
        if name not in cards and (not name or name == "auto" or name.startswith(_OPENAI_AUDIO)):
            name = None
        if not any(card.kind == kind and name in (None, card.model) for card in cards.values()):
            cards = await self.cards(fresh=True)
        if name in cards:
            return _of_kind(cards[name], kind)
        own = sorted(model for model, card in cards.items() if card.kind == kind)
        if not name and len(own) == 1:
            return cards[own[0]]
        running = {member.model for member in await self._broker.members() if kind in member.tasks}
        if not name and own:
            return cards[min(running.intersection(own) or own)]
        if running and name in (None, *running):
            raise ApiError(
                503, f"the {kind} model is still loading", code="model_loading", headers={"Retry-After": "5"}
            )
        if own:
            message = f"there is no model {shown(name)}; the {kind} models are: {', '.join(own)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        message = f"{param}: there is no {kind} model here; the operator must start one with {_AUDIO_FLAGS[kind]}"
        raise invalid(param, message, "unsupported_parameter")

    async def tokenizer(self, digest: str) -> Tokenizer:
        if found := self._tokenizers.get(digest):
            return found
        async with self._loading:
            if digest not in self._tokenizers:
                vocabulary = await self._broker.vocabulary(digest)
                if vocabulary is None:
                    raise ApiError(503, "the model's tokenizer is not in Redis yet", code="model_loading")
                if len(self._tokenizers) >= _TOKENIZERS:
                    del self._tokenizers[next(iter(self._tokenizers))]
                self._tokenizers[digest] = await asyncio.to_thread(Tokenizer, vocabulary)
            return self._tokenizers[digest]


def _of_kind(card: Card, kind: ModelKind) -> Card:
    if card.kind != kind:
        raise invalid("model", f"{card.model} is a {card.kind} model, which answers at {_ROUTES[card.kind]}")
    return card
