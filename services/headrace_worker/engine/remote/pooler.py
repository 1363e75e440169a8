"""Passes embedding and reranking on to the upstream server.

Embeddings go as token ids where the model's tokenizer is at hand and the server takes them. All else goes as text,
which the stand-in vocabulary carries through the queue.
"""

import asyncio
import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from headrace.messages import Card, ModelKind, PoolingConfig
from headrace.registry import Capability
from headrace.tokenizer import Tokenizer
from headrace.vectors import as_bytes
from headrace_worker.engine.disk_cache import digest_of
from headrace_worker.engine.interface import EngineConfig, EngineError, LoadError, Passage, PassageRefused
from headrace_worker.engine.remote import stand_in
from headrace_worker.engine.remote.discovery import listed_entry, matching_tokenizer, once_up, tokenizer_name
from headrace_worker.engine.remote.engine import STRIKES, RemoteBase
from headrace_worker.engine.remote.server import Busy, Failure, Refused, Server
from headrace_worker.engine.remote.traffic import Traffic

log = logging.getLogger(__name__)

_QUERY = "What drives a water mill?"
_DOCUMENTS = ("A water mill is driven by a stream that turns its wheel.", "Tokenizers split 1234567 oddly: Привет!")
_UNSTATED_CONTEXT = 8192
_SAME_COSINE = 0.999
_LEAST_SHARE = 1e-15  # a score of exactly 0 or 1 has no logit


class _Item(msgspec.Struct):
    index: int
    embedding: list[float] = []
    relevance_score: float | None = None


class _Reply(msgspec.Struct):
    data: list[_Item] = []
    results: list[_Item] = []


@dataclass(frozen=True)
class _Model:
    """The upstream server's model, and the calls to it."""

    server: Server
    name: str
    kind: ModelKind

    async def embed(self, inputs: Sequence[str | Sequence[int]]) -> list[list[float]]:
        reply = await self.server.post("embeddings", {"model": self.name, "input": inputs}, _Reply)
        return _in_order([(it.index, it.embedding) for it in reply.data], len(inputs))

    async def score(self, query: str, documents: Sequence[str]) -> list[list[float]]:
        body = {"model": self.name, "query": query, "documents": documents, "top_n": len(documents)}
        reply = await self.server.post("rerank", body, _Reply)
        scores = [(it.index, [it.relevance_score]) for it in reply.results if it.relevance_score is not None]
        return _in_order(scores, len(documents))

    async def trial(self) -> list[list[float]]:
        return await (self.score(_QUERY, _DOCUMENTS) if self.kind == "rerank" else self.embed(_DOCUMENTS))


def _in_order(indexed: list[tuple[int, list[float]]], count: int) -> list[list[float]]:
    indexed.sort()
    if [index for index, values in indexed if values] != list(range(count)):
        raise Failure(f"the upstream server's reply does not have one result for each of {count} inputs")
    return [values for _, values in indexed]


def load_remote_pooler(config: EngineConfig, kind: ModelKind) -> "RemotePooler":
    return asyncio.run(once_up(config, partial(_inspect, kind)))


async def _inspect(kind: ModelKind, server: Server, config: EngineConfig) -> "RemotePooler":
    model = _Model(server, config.upstream_model or config.model, kind)
    entry = await listed_entry(server, model.name)
    try:
        trial = await model.trial()
    except Failure as failure:
        if failure.status == 501:  # llama.cpp's answer where it was started for something else
            raise LoadError(f"{failure}; start it for {kind}") from None
        raise
    check = partial(_check, model, tokenizer_name(config), trial)
    own = await matching_tokenizer(config, check, "texts") if kind == "embedding" else None
    tokenizer, meta = own or Tokenizer(stand_in.vocabulary()), entry.get("meta") or {}
    limits = (entry.get("max_model_len"), meta.get("n_ctx"), meta.get("n_ctx_train"))
    context = config.upstream_context or min((it for it in limits if isinstance(it, int)), default=_UNSTATED_CONTEXT)
    normalized = kind == "embedding" and all(math.isclose(math.hypot(*it), 1, rel_tol=0.01) for it in trial)
    card = Card(
        model=config.served_model_name or config.model,
        revision=digest_of(model.name, config.revision, tokenizer.digest, len(trial[0]))[:16],
        context=min(context, config.max_model_len or context),
        vocab_size=tokenizer.backend.get_vocab_size(),
        eos_tokens=(),
        tokenizer=tokenizer.digest,
        engine="remote",
        stand_in=own is None,
        kind=kind,
        pooling=PoolingConfig(dimensions=len(trial[0]), normalized=normalized),
    )
    log.info("%s runs upstream, and is sent %s", card.model, "token ids" if own else "text")
    # llama.cpp gives a cross-encoder's logit, and most others its sigmoid.
    gives_logits = any(not 0 <= it[0] <= 1 for it in trial)
    return RemotePooler(config, replace(model, server=Server(config)), card, tokenizer, gives_logits)


async def _check(model: _Model, name: str, vectors: list[list[float]], tokenizer: Tokenizer) -> None:
    """Raise LoadError unless the server makes the same `vectors` of the tokenizer's ids as it made of the texts."""
    try:
        of_ids = await model.embed([tokenizer.encode(text) for text in _DOCUMENTS])
    except Failure as failure:
        if isinstance(failure, Busy) or not failure.status:
            raise
        raise LoadError(f"an embedding of token ids failed ({failure})") from None
    if any(_cosine(*pair) < _SAME_COSINE for pair in zip(vectors, of_ids, strict=True)):
        raise LoadError(f"the upstream server makes other vectors of the tokens of {name} than of their text")


def _cosine(one: list[float], other: list[float]) -> float:
    return sum(a * b for a, b in zip(one, other, strict=False)) / (math.hypot(*one) * math.hypot(*other) or 1)


class RemotePooler(RemoteBase):
    def __init__(
        self, config: EngineConfig, model: _Model, card: Card, tokenizer: Tokenizer, gives_logits: bool
    ) -> None:
        super().__init__(model.server, Traffic(config.upstream_concurrency, model.trial))
        self.card, self.tokenizer = card, tokenizer
        self.capabilities: tuple[Capability] = ("score",) if card.kind == "rerank" else ("embed",)
        self._model, self._gives_logits = model, gives_logits

    async def pool(self, passages: Sequence[Passage], priority: int = 0) -> bytes:
        self._loop = asyncio.get_running_loop()
        async with self._traffic.place(priority):
            vectors = await self._call_or_bisect(passages, 0)
        if self.card.pooling and any(len(it) != self.card.pooling.dimensions for it in vectors):
            raise EngineError("the upstream server's vectors have changed their size; restart this worker")
        return as_bytes([*itertools.chain.from_iterable(vectors)])

    async def _call_or_bisect(self, passages: Sequence[Passage], first: int) -> list[list[float]]:
        """Halve what the server refuses, until it takes each part or one passage is left to name."""
        try:
            return await self._call_with_retries(passages)
        except Refused as refusal:
            if not (half := len(passages) // 2):
                raise PassageRefused(str(refusal), first) from None
        front = await self._call_or_bisect(passages[:half], first)
        return front + await self._call_or_bisect(passages[half:], first + half)

    async def _call_with_retries(self, passages: Sequence[Passage]) -> list[list[float]]:
        failures = strikes = 0
        while True:
            outages = await self._traffic.clear()
            try:
                return await self._call(passages)
            except Refused:
                raise
            except Failure as failure:
                strikes += await self._traffic.recover(failure, failures, outages)
                failures += 1
                if strikes >= STRIKES:
                    raise EngineError(f"{failure}, {STRIKES} times for these texts alone") from None

    async def _call(self, passages: Sequence[Passage]) -> list[list[float]]:
        decode = self.tokenizer.decode
        if self.card.kind == "embedding":
            return await self._model.embed([decode(it.tokens) if self.card.stand_in else it.tokens for it in passages])
        length = len(passages[0].tokens) - passages[0].second  # a job's pairs all begin with one query
        query, documents = decode(passages[0].tokens[:length]), [decode(it.tokens[length:]) for it in passages]
        scores = await self._model.score(query, documents)
        return scores if self._gives_logits else [[_logit(score)] for (score,) in scores]


def _logit(share: float) -> float:
    share = min(max(share, _LEAST_SHARE), 1 - _LEAST_SHARE)
    return math.log(share / (1 - share))
