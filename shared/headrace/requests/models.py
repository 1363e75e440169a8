"""Finds the model that a request names among those that workers have published, and caches cards and tokenizers."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from headrace.broker import Broker
from headrace.messages import Card, Member, ModelKind, TaskCard
from headrace.registry import MODEL_FLAGS, TASKS, pooling_tasks
from headrace.requests.errors import ApiError, invalid, shown, unsupported
from headrace.tokenizer import Tokenizer

_FRESH_SECONDS = 5.0  # how long cached cards are used, in case the notice of a change was lost
_MAX_TOKENIZERS = 16
_ROUTES = {
    "text": "/v1/chat/completions",
    "transcription": "/v1/audio/transcriptions",
    "speech": "/v1/audio/speech",
    "embedding": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


class ServedModel(NamedTuple):
    card: Card
    tokenizer: Tokenizer


class Models:
    """A cache of the cards and tokenizers that workers have published."""

    def __init__(self, broker: Broker, default: str | None) -> None:
        self._broker = broker
        self._default = default
        self._cards: dict[str, Card] = {}
        self._good_until = 0.0
        self._tasks: dict[str, TaskCard] = {}
        self._tasks_good_until = 0.0
        self._changes = 0
        self._tokenizers: dict[str, Tokenizer] = {}
        self._loading = asyncio.Lock()
        self._changed = asyncio.Event()

    def changed(self) -> None:
        self._good_until = self._tasks_good_until = 0
        self._changes += 1
        self._changed.set()

    async def keep_warm(self) -> None:
        """Load each new model's tokenizer before its first prompt needs it."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            with suppress(Exception):  # the first prompt that needs it tries again, and its client gets the error
                for card in list((await self.cards()).values())[:_MAX_TOKENIZERS]:
                    await self.tokenizer(card.tokenizer)

    async def cards(self, fresh: bool = False) -> dict[str, Card]:
        if not fresh and time.monotonic() < self._good_until:
            return self._cards
        changes, cards = self._changes, await self._broker.cards()
        if changes == self._changes:
            self._cards, self._good_until = cards, time.monotonic() + _FRESH_SECONDS
        return cards

    async def custom_tasks(self, wanted: str | None) -> dict[str, TaskCard]:
        """The cards of custom tasks, with `wanted` among them if it exists. None are needed for a built-in task."""
        if wanted is None or wanted in TASKS:
            return {}
        if wanted not in self._tasks or time.monotonic() >= self._tasks_good_until:
            self._tasks_good_until = time.monotonic() + _FRESH_SECONDS  # first, so that a change meanwhile counts
            self._tasks = await self._broker.custom.cards()
        return self._tasks

    async def model(self, name: str | None) -> ServedModel:
        """The text model of this name, or with no name the default one."""
        card = await self.card_of_kind("text", name)
        return ServedModel(card, await self.tokenizer(card.tokenizer))

    async def card_of_kind(self, kind: ModelKind, name: str | None = None, param: str = "model") -> Card:
        """Like `card`, but refuse a model of another kind."""
        card = await self.card(name, kind, param)
        if card.kind != kind:
            what = f"{'an' if card.kind == 'embedding' else 'a'} {card.kind} model"
            raise invalid("model", f"{card.model} is {what}, which answers at {_ROUTES[card.kind]}")
        return card

    async def card(self, name: str | None, kind: ModelKind = "text", param: str = "model") -> Card:
        """The model of this name, or with no name the default one of this kind. `param` is the field that needs it."""
        default = self._default if kind == "text" else None
        name = (default and await self._unless_pooling(default)) if name in (None, "", "auto") else name
        cards = await self.cards()
        if (name not in cards) if name else not any(card.kind == kind for card in cards.values()):
            cards = await self.cards(fresh=True)
        if name in cards:
            return cards[name]
        known = sorted(model for model, card in cards.items() if card.kind == kind)
        if not name and len(known) == 1:
            return cards[known[0]]

        running = {it.model for it in await self._broker.members() if it.model and _may_serve(it, kind, cards)}
        if not name and known:  # a card outlives its workers, so prefer a model that still has some
            candidates = [self._default] if self._default in known else sorted(running.intersection(known)) or known
            if kind == "embedding" and len(candidates) > 1:  # two models' vectors must never end up in one index
                raise invalid("model", f"there are several embedding models, so name one: {', '.join(candidates)}")
            return cards[candidates[0]]
        if loading := sorted(model for model in running if name in (None, model)):
            message = f"the model {loading[0]} is still loading{'; graph prompts work meanwhile' * (kind == 'text')}"
        elif kind != "text" and not known:
            message = f"{param}: there is no {kind} model here; the operator must start one with {MODEL_FLAGS[kind]}"
            raise invalid(param, message, "unsupported_parameter")
        elif not name or name == default:
            message = f"the model{f' {name}' if name else ''} is still loading, or no worker has been started for it"
        else:
            which = "models" if kind == "text" else f"{kind} models"
            message = f"there is no model {shown(name)}; the {which} are: {', '.join(known) or 'none yet'}"
            raise ApiError(404, message, param="model", code="model_not_found")
        raise ApiError(503, message, code="model_loading", headers={"Retry-After": "5"})

    async def _unless_pooling(self, default: str) -> str:
        """Let a running text model stand in for a default one that embeds or reranks."""
        cards = await self.cards()
        if default not in cards or not cards[default].pooling:
            return default
        running = {it.model for it in await self._broker.members()}
        return min((name for name, card in cards.items() if card.kind == "text" and name in running), default=default)

    async def embedders(self) -> list[str]:
        """The names of the embedding models, with "auto" if there is no speech model that it could mean instead."""
        cards = (await self.cards()).values()
        names = [card.model for card in cards if card.kind == "embedding"]
        return [*names, "auto"] if names and all(card.kind != "speech" for card in cards) else names

    async def tokenizer(self, digest: str) -> Tokenizer:
        if found := self._tokenizers.get(digest):
            return found
        async with self._loading:
            if digest not in self._tokenizers:
                vocabulary = await self._broker.vocabulary(digest)
                if vocabulary is None:
                    raise ApiError(503, "the model's tokenizer is not in Redis yet", code="model_loading")
                if len(self._tokenizers) >= _MAX_TOKENIZERS:
                    del self._tokenizers[next(iter(self._tokenizers))]
                self._tokenizers[digest] = await asyncio.to_thread(Tokenizer, vocabulary)
            return self._tokenizers[digest]


def _may_serve(worker: Member, kind: ModelKind, cards: Collection[str]) -> bool:
    """Whether a worker's model may be of this kind. Until it has loaded, a --model may turn out to embed or rerank."""
    served = next((task for task in MODEL_FLAGS if task in worker.tasks), "text")
    return served == kind or (served == "text" and kind in pooling_tasks() and worker.model not in cards)


def by_engine(card: Card) -> str:
    return f"by the {card.engine} engine of {card.model}"


def need_tokenizer(card: Card, param: str, why: str = "") -> None:
    """Refuse `param` if the model's engine is a remote one that does not have its tokenizer."""
    if card.stand_in:
        raise unsupported(param, f"{why}{by_engine(card)}, which does not have the model's tokenizer")


def check_ids(tokens: Collection[int], card: Card, param: str, what: str = "") -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < card.vocab_size:
            message = f"{what or param} has the token {token}, but this model's run from 0 to {card.vocab_size - 1}"
            raise invalid(param, message)
