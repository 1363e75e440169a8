"""Tokenizes the texts of an embedding or reranking request as sentence-transformers does, and cuts them into jobs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace.messages import PoolingConfig
from headrace.messages.passages import pack
from headrace.registry import PoolingOptions
from headrace.requests.builder import JobBuilder
from headrace.requests.errors import ApiError, invalid, shown, unsupported
from headrace.requests.models import check_ids, need_tokenizer
from headrace.requests.prompts import Prompt
from headrace.requests.request import EmbeddingRequest, PoolingRequest, RerankRequest
from headrace.tokenizer import WINDOW, Tokenizer

# A job is large enough for the queue's cost to be small beside the model's, and small enough for workers to share a
# request, and for a crash to repeat little.
JOB_TOKENS, JOB_PASSAGES = 4096, 256


class _Passage(NamedTuple):
    tokens: list[int]
    second: int = 0


def prepare_embedding(builder: JobBuilder[EmbeddingRequest], prompt: Prompt) -> None:
    request, full = builder.request, _config(builder).dimensions
    if request.dimensions and request.dimensions > full:
        message = f"dimensions is {request.dimensions}, but the vectors of {builder.card.model} have only {full}"
        raise invalid(request.param("dimensions"), message)
    request.shape.dimensions = request.dimensions or full
    before, after = builder.tokenizer.specials_around
    limit = _limit(builder, len(before) + len(after))
    room, passages = limit - len(before) - len(after), []
    if request.tokens:
        inputs = _given_tokens(builder)
        if request.add_special_tokens is False:
            before, after, room = [], [], limit
    elif request.add_special_tokens is False:
        raise unsupported(request.param("add_special_tokens"), "as false for text; send the model's token ids")
    else:
        prefix = _prefix(builder)
        inputs = _tokenized(builder.tokenizer, [prefix + text for text in request.texts], room)
    for index, tokens in enumerate(inputs):
        if len(tokens) > room and not request.truncate:
            raise _too_long(builder, index, len(before) + len(tokens) + len(after), limit)
        passages.append(_Passage(before + tokens[:room] + after))
    _add_jobs(builder, prompt, passages, request.dimensions)


def prepare_rerank(builder: JobBuilder[RerankRequest], prompt: Prompt) -> None:
    request, (before, between, after, typed) = builder.request, builder.tokenizer.specials_around_pair
    specials = len(before) + len(between) + len(after)
    limit = _limit(builder, specials + 1)
    room, passages = limit - specials, []
    query, *documents = _tokenized(builder.tokenizer, [_prefix(builder) + request.query, *request.texts], room)
    for index, document in enumerate(documents):
        document = document[: request.document_tokens]
        if len(query) + len(document) > room and not request.truncate:
            raise _too_long(builder, index, specials + len(query) + len(document), limit, "with the query ")
        first, second = longest_first(len(query), len(document), room)
        tokens = before + query[:first] + between + document[:second] + after
        passages.append(_Passage(tokens, 0 if typed is None else typed + second))
    builder.charge(sum(map(len, request.shape.documents)))
    _add_jobs(builder, prompt, passages)


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths to which a pair is cut. The shorter text keeps up to half of the room, and the longer the rest."""
    kept = min(first, second, room // 2)
    return (min(first, room - kept), kept) if first > second else (kept, min(second, room - kept))


def _config(builder: JobBuilder[PoolingRequest]) -> PoolingConfig:
    assert builder.card.pooling
    return builder.card.pooling


def _limit(builder: JobBuilder[PoolingRequest], least: int) -> int:
    """The most tokens that a passage may have. A length that the request asks for must be more than `least`."""
    request, limit = builder.request, builder.max_prompt_tokens
    if request.truncate:
        need_tokenizer(builder.card, request.param("truncate"))
    if builder.card.stand_in:  # its tokens are bytes, so only the upstream server can tell what fits
        return builder.settings.max_body_bytes
    if request.max_length is not None and not least < request.max_length <= limit:
        param = request.param("truncate")
        raise invalid(param, f"{param} is {request.max_length}, but must be from {least + 1} to {limit}, or -1")
    if limit <= least:
        raise invalid(request.param("texts"), f"the limit of {limit} tokens leaves no room beside the special ones")
    return request.max_length or limit


def _prefix(builder: JobBuilder[PoolingRequest]) -> str:
    """The model's prompt that the request names, or else its default one."""
    config, param = _config(builder), builder.request.param("prompt_name")
    if (name := builder.request.prompt_name or config.default_prompt) is None:
        return ""
    if name not in config.prompts:
        known = f"has only {', '.join(config.prompts)}" if config.prompts else "has none; begin each text with yours"
        raise invalid(param, f"{param} is {shown(name)}, but {builder.card.model} {known}")
    return config.prompts[name]


def _tokenized(tokenizer: Tokenizer, texts: Sequence[str], enough: int) -> Iterator[list[int]]:
    """Each text's tokens, a window's worth at a time. Of a vast text there are only somewhat more than `enough`."""
    group: list[str] = []
    size = 0
    for text in texts:
        if group and size + len(text) > WINDOW:
            yield from tokenizer.encode_many(group)
            group, size = [], 0
        if len(text) <= WINDOW:
            group.append(text)
            size += len(text)
            continue
        tokens: list[int] = []
        for window in tokenizer.encode_windows(text, chat=False):
            tokens += window
            if len(tokens) > enough:
                break
        yield tokens
    yield from tokenizer.encode_many(group)


def _given_tokens(builder: JobBuilder[EmbeddingRequest]) -> Iterator[list[int]]:
    """The client's token ids, without the special ones unless it wants no others added.

    Some clients send the ids of OpenAI's tokenizer to any server, and a model would make nonsense of them without
    complaint. So ids count as the model's only if they have its special tokens, or the request says what to do.
    """
    request, param = builder.request, builder.request.param("texts")
    need_tokenizer(builder.card, param, "as token ids ")
    if request.prompt_name:
        raise unsupported(request.param("prompt_name"), "with token ids; send text")
    before, after = builder.tokenizer.specials_around
    for index, tokens in enumerate(request.tokens):
        if request.add_special_tokens is None:
            inner = tokens[len(before) : len(tokens) - len(after)]
            if not (before or after) or before + inner + after != tokens:
                raise invalid(
                    f"{param}[{index}]",
                    f"{param}[{index}] is token ids without the special tokens of {builder.card.model}, so they may be "
                    "another tokenizer's. Send text; with LangChain, give check_embedding_ctx_length=False. If they "
                    f"are this model's, set {request.param('add_special_tokens')} to true or false",
                )
            tokens = inner
        check_ids(tokens, builder.card, f"{param}[{index}]")
        yield tokens


def _too_long(builder: JobBuilder[PoolingRequest], index: int, count: int, limit: int, how: str = "") -> ApiError:
    request, param = builder.request, f"{builder.request.param('texts')}[{index}]"
    said = f"at least {count}" if request.texts and len(request.texts[index]) > WINDOW else str(count)
    message = f"this model's maximum context length is {limit} tokens, but {how}{param} has {said}"
    return invalid(param, f"{message}; shorten it, or ask for truncate", "context_length_exceeded")


def _add_jobs(
    builder: JobBuilder[PoolingRequest], prompt: Prompt, passages: list[_Passage], dimensions: int | None = None
) -> None:
    starts, size = [0], 0
    for index, passage in enumerate(passages):
        if not passage.tokens:
            param = f"{builder.request.param('texts')}[{index}]"
            raise invalid(param, f"{param} has no tokens; leave it out")
        count = builder.card.count(passage.tokens)
        if size and (size + count > JOB_TOKENS or index - starts[-1] == JOB_PASSAGES):
            starts.append(index)
            size = 0
        size += count
    for start, end in zip(starts, [*starts[1:], len(passages)], strict=True):
        builder.add(prompt.task, options=PoolingOptions(start, dimensions), passages=pack(passages[start:end]))
