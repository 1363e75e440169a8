"""Writes vectors as OpenAI's list of embeddings, and scores as the ranking that Cohere, Jina and vLLM give."""

import math
from base64 import b64decode
from collections.abc import Iterator

import msgspec

from headrace.messages import Request, Result, encode
from headrace.requests.request import Json, Shape
from headrace.vectors import as_floats, split


def pooled_reply(request: Request, shape: Shape, answer: Result) -> bytes:
    """Write the reply to an embedding or reranking request.

    A request that was cut short has the vectors that were finished, but no ranking, and says why if it failed.
    """
    count = answer.usage.prompt_tokens
    fields: Json = {"id": request.id, "object": "list", "created": int(request.created), "model": shape.model}
    if shape.reply == "rerank":
        whole = all(choice.finish == "stop" for choice in answer.choices)
        fields["results"] = _ranking(shape, answer) if whole else []
    else:
        fields["data"] = [_embedding(shape, *it) for it in _vectors(answer, shape.dimensions)]
    fields["usage"] = {"prompt_tokens": count, "total_tokens": count}
    if answer.fingerprint:
        fields["system_fingerprint"] = answer.fingerprint
    if error := next((choice.error for choice in answer.choices if choice.error), None):
        fields["error"] = error
    return encode(fields)


def _vectors(answer: Result, dimensions: int) -> Iterator[tuple[int, bytes]]:
    for details in (choice.details for choice in answer.choices if choice.finish == "stop"):
        yield from enumerate(split(b64decode(details["vectors"]), dimensions), details["first"])


def _embedding(shape: Shape, index: int, vector: bytes) -> Json:
    # msgspec writes bytes as base64. Floats are written at once, since as objects they take eight times the memory.
    embedding = vector if shape.reply == "base64" else msgspec.Raw(encode(as_floats(vector)))
    return {"object": "embedding", "index": index, "embedding": embedding}


def _ranking(shape: Shape, answer: Result) -> list[Json]:
    """Order by the logit, which still tells documents apart where its sigmoid has rounded to one."""
    logits = sorted(((index, as_floats(it)[0]) for index, it in _vectors(answer, 1)), key=lambda it: -it[1])
    return [
        {"index": index, "relevance_score": _sigmoid(logit)}
        | ({"document": {"text": shape.documents[index]}} if shape.documents else {})
        for index, logit in logits[: shape.top_n]
    ]


def _sigmoid(logit: float) -> float:
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))
