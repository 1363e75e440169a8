"""A body's sampling fields as the engine takes them."""

import hashlib
import secrets

from msgspec.structs import replace

from headrace.messages import Card, Sampling
from headrace.protocols.openai.bodies import Body, ChatBody, CompletionBody
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.grammar import format_of
from headrace.requests.limits import check_ids
from headrace.requests.tools import calling_of

_SEEDS = 2**63


def sampling_of(body: CompletionBody | ChatBody, card: Card) -> Sampling:
    """All that is the same for each prompt. The caller adds the length and the grammar."""
    stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
    greedy = body.top_p == 0  # no probability mass leaves only the likeliest token
    check_ids(body.stop_token_ids or [], card, "stop_token_ids", "stop_token_ids")
    return Sampling(
        max_tokens=0,
        seed=secrets.randbelow(_SEEDS) if body.seed is None else body.seed % _SEEDS,
        n=body.n or 1,
        temperature=1.0 if body.temperature is None else body.temperature,
        top_p=body.top_p or 1.0,
        top_k=1 if greedy else max(body.top_k or 0, 0),
        min_p=body.min_p or 0.0,
        presence_penalty=body.presence_penalty or 0.0,
        frequency_penalty=body.frequency_penalty or 0.0,
        repetition_penalty=body.repetition_penalty or 1.0,
        logit_bias=_bias(body, card),
        stop=tuple(dict.fromkeys(filter(None, stop))),
        ignore_eos=bool(body.ignore_eos),
        min_tokens=body.min_tokens or 0,
        stop_token_ids=tuple(body.stop_token_ids or ()),
        include_stop_str_in_output=bool(body.include_stop_str_in_output),
        logprobs=logprobs_of(body),
        prompt_logprobs=isinstance(body, CompletionBody) and bool(body.echo) and body.logprobs is not None,
    )


def logprobs_of(body: CompletionBody | ChatBody) -> int | None:
    if isinstance(body, CompletionBody):
        return body.logprobs
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs: true")
    return (body.top_logprobs or 0) if body.logprobs else None


def derived_seed(seed: int, choice: int) -> int:
    """For a task whose choices are separate jobs. The first keeps the seed, so it is the same for any n."""
    if choice == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest()) % _SEEDS


def fitted(sampling: Sampling, card: Card, body: Body) -> Sampling:
    """As this card's engine takes it. What that cannot honour is refused."""
    field = card.lacks(sampling)
    if field == "grammar":
        format, calling = format_of(body), isinstance(body, ChatBody) and calling_of(body)
        thinks = sampling.keep_special and not card.stand_in  # a schema has no room for the thinking before it
        if card.takes_schemas and format and format.schema is not None and not calling and not thinks:
            return fitted(replace(sampling, grammar=None, json_schema=format.schema), card, body)
        field = format.param if format and not calling else "tools"
    if field == "prompt_logprobs":
        raise unsupported("echo", f"{by_engine(card)} together with logprobs")
    if field:
        raise unsupported(field, by_engine(card))
    return sampling


def by_engine(card: Card) -> str:
    return f"by the {card.engine} engine of {card.model}"


def need_tokenizer(card: Card, param: str, why: str = "") -> None:
    if card.stand_in:
        raise unsupported(param, f"{why}{by_engine(card)}, which does not have the model's tokenizer")


def _bias(body: Body, card: Card) -> dict[int, float]:
    if body.logit_bias:
        need_tokenizer(card, "logit_bias")
    bias = {}
    for key, value in (body.logit_bias or {}).items():
        if not (key.isascii() and key.isdigit() and len(key) < 12):
            raise invalid("logit_bias", f"logit_bias has the key {shown(key)}, but its keys are token ids")
        bias[int(key)] = value
    check_ids(list(bias), card, "logit_bias", "logit_bias")
    return bias
