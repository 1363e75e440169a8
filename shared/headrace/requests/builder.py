"""Collects the jobs of one request, and holds them to the limits of the model and the gateway."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pkgutil import resolve_name
from typing import Generic, TypeVar

from msgspec.structs import replace

from headrace.lanes import Lane
from headrace.messages import Card, Job, Media, ModelKind, Outline, Passages, Sampling
from headrace.observability import tracing
from headrace.registry import Options, Task
from headrace.requests import remote
from headrace.requests.constraints.schemas import check_of
from headrace.requests.errors import ApiError, invalid, shown, unsupported
from headrace.requests.media import Attachments
from headrace.requests.models import Models, by_engine, check_ids, need_tokenizer
from headrace.requests.prompts import Prompt
from headrace.requests.request import (
    BaseRequest,
    ChatRequest,
    TextRequest,
)
from headrace.settings.common import listed
from headrace.settings.gateway import GatewaySettings
from headrace.tokenizer import WINDOW, TemplateError, Tokenizer

R = TypeVar("R", bound=BaseRequest, covariant=True)

SEEDS = 2**63
_MAX_GROWTH = 8  # jobs repeat parts of a body, and together may be this many times the largest body allowed
_NO_SAMPLING = Sampling(max_tokens=0)

_resolve = cache(resolve_name)
_lane = lru_cache(maxsize=4096)(Lane)  # a lane keeps its name, which is slow to spell


@dataclass
class JobBuilder(Generic[R]):
    """Collects a request's jobs in the order of their choices. A task's `prepare` function adds them to it."""

    request: R
    request_id: str
    tenant: str
    settings: GatewaySettings
    attachments: Attachments
    # Only a task that needs an engine may read the card, and an audio task only that.
    card: Card = field(init=False)
    tokenizer: Tokenizer = field(init=False)
    sampling: Sampling = field(init=False)  # all that the request's prompts share; its `max_tokens` is 0
    jobs: list[tuple[Lane, Job]] = field(default_factory=list)
    outlines: list[Outline] = field(default_factory=list)
    _choices: int = 0
    _bytes: int = 0

    async def load_model(self: "JobBuilder[TextRequest]", models: Models) -> None:
        """Find the request's text model, and complete its sampling parameters for that model."""
        request = self.request
        self.card, self.tokenizer = await models.model(request.model)
        request.shape.model, request.shape.fingerprint = self.card.model, self.card.fingerprint
        check_ids(request.sampling.stop_token_ids, self.card, request.param("stop_token_ids"))
        defaults = self.card.sampling_defaults if self.settings.generation_config else {}
        sampling = replace(request.sampling, **{it: defaults[it] for it in defaults.keys() - request.given})
        self.sampling = replace(
            sampling,
            seed=secrets.randbelow(SEEDS) if request.seed is None else request.seed % SEEDS,
            temperature=sampling.temperature if request.temperature is None else request.temperature,
            logit_bias=_logit_bias(request, self.card) if request.logit_bias else {},
        )

    async def load_card(self, models: Models, kind: ModelKind) -> None:
        """Find the request's model of a kind that does not generate text."""
        use_default = self.request.model_is_alias and self.request.model not in await models.cards()
        self.card = await models.card_of_kind(kind, None if use_default else self.request.model)
        self.request.shape.model = self.card.model

    def prepare(self, prompt: Prompt) -> None:
        """Add a prompt's jobs, through the `prepare` function that its task has in the registry."""
        try:
            _resolve(prompt.task.prepare)(self, prompt)
        except TemplateError as error:
            raise invalid(self._input_param, str(error)) from None

    def add(
        self,
        task: Task,
        text: str = "",
        tokens: list[int] | None = None,
        sampling: Sampling = _NO_SAMPLING,
        options: Options | None = None,
        media: Sequence[Media] = (),
        choices: int = 1,
        passages: Passages | None = None,
    ) -> None:
        """Add a job that answers the request's next `choices` choices."""
        request, card, speculate, check = self.request, self.card if task.needs else None, False, None
        if task.needs == "generate" and isinstance(request, TextRequest):
            sampling, speculate = _for_engine(sampling, self.card, request), bool(request.speculate)
            if request.speculate is None:
                speculate = task.name in listed(self.settings.speculate_tasks)
            if sampling.logprobs is not None:
                request.shape.tokenizer = self.card.tokenizer
            if check := check_of(request):
                request.shape.staged = request.shape.checked = True
        job = Job(
            first_choice=self._choices,
            text=text,
            tokens=tokens or [],
            tokenizer=card.tokenizer if card else "",
            sampling=sampling,
            options={name: value for name, value in vars(options or task.options()).items() if value is not None},
            speculate=speculate,
            media=list(media),
            passages=passages,
            check=check,
            request_id=self.request_id,
            trace=tracing.current(),
        )
        model, revision = (card.model, card.revision) if card else ("", "")
        self.jobs.append((_lane(task.name, task.version, model, revision, request.priority, self.tenant), job))
        self.outlines.append(Outline(task.name, self._choices, choices, card.count(range(job.size)) if card else 0))
        self._choices += choices

        # An estimate of the job's JSON, since encoding it here would double that work.
        forms = (sampling.json_schema, sampling.regex, sampling.choices, sampling.gbnf, sampling.conversation)
        size = len(text) + (4 if passages else 6) * job.size
        size += sum(len(str(it)) for it in (sampling.grammar, sampling.forced, check, *forms) if it)
        self.charge(size + 12 * len(sampling.logit_bias) + sum(map(len, sampling.stop)))

    def charge(self, size: int) -> None:
        """Count bytes that the request will store, and refuse it once they are too many."""
        self._bytes += size
        if self._bytes > (limit := _MAX_GROWTH * self.settings.max_body_bytes):
            message = f"the request makes more than {limit} bytes of jobs; send its prompts in several requests"
            raise ApiError(413, message, code="body_too_large")

    def refuse_vast(self, prompt: Prompt, text: str, chat: bool) -> None:
        """Refuse a long text as soon as it is seen to be far too long. Tokenizing megabytes whole takes gigabytes."""
        count = 0
        for tokens in self.tokenizer.encode_windows(text, chat=chat) if len(text) > 2 * WINDOW else ():
            count += self.card.count(tokens)
            if count > 2 * self.max_prompt_tokens:
                raise self._too_long(prompt, f"more than {count}")

    def max_tokens(
        self: "JobBuilder[TextRequest]",
        prompt: Prompt,
        tokens: list[int],
        default: int | None = None,
        cap: bool = False,
    ) -> int:
        """Check a prompt's tokens, and return how many may follow them.

        A default length shrinks to fit the context. One that the client asked for must fit, unless `cap` says that it
        may only lower the default, or the request's `cap_max_tokens` lets it shrink too.
        """
        card, param, asked = self.card, self.request.param("max_tokens"), self.request.max_tokens
        if not tokens:
            raise invalid(self._input_param, f"prompt {prompt.number} has no tokens")
        check_ids(tokens, card, self._input_param, f"prompt {prompt.number}")
        # Without the model's tokenizer the count is an estimate, so refuse only what surely does not fit.
        count = card.count(tokens) // 2 if card.stand_in else len(tokens)
        said = f"at least {count}" if card.stand_in else str(count)
        ceiling, room = self.settings.max_new_tokens or card.context, card.context - count
        if count > self.max_prompt_tokens or (room == 0 and asked != 0):
            raise self._too_long(prompt, said)
        if asked is not None and self.request.cap_max_tokens:
            asked = min(asked, ceiling, room)
        if asked is not None and asked > ceiling:
            message = f"{param} is {asked} for prompt {prompt.number}, and the limit is {ceiling}; ask for fewer"
            if asked > room:
                message += f" (this model's maximum context length is {card.context} tokens)"
            raise invalid(param, message, "max_tokens_exceeded")
        if asked is None or cap:
            return min(limit for limit in (asked, default, ceiling, room) if limit is not None)
        if asked > room:
            raise invalid(
                self._input_param,
                f"this model's maximum context length is {card.context} tokens, but prompt {prompt.number} has "
                f"{said} and {param} is {asked}, which makes {count + asked}; shorten one of them",
                "context_length_exceeded",
            )
        return asked

    @property
    def _input_param(self) -> str:
        return self.request.param("messages" if isinstance(self.request, ChatRequest) else "prompts")

    @property
    def max_prompt_tokens(self) -> int:
        return min(self.settings.max_prompt_tokens or self.card.context, self.card.context)

    def _too_long(self, prompt: Prompt, count: str) -> ApiError:
        if self.max_prompt_tokens < self.card.context:
            limit = f"the maximum context length for a prompt is {self.max_prompt_tokens} tokens here"
        else:
            limit = f"this model's maximum context length is {self.card.context} tokens, the answer included"
        message = f"{limit}, but prompt {prompt.number} has {count}; shorten it"
        return invalid(self._input_param, message, "context_length_exceeded")


def _logit_bias(request: TextRequest, card: Card) -> dict[int, float]:
    need_tokenizer(card, param := request.param("logit_bias"))
    for key in request.logit_bias:
        if not (key.isascii() and key.isdigit() and len(key) < 12):
            raise invalid(param, f"{param} has the key {shown(key)}, but its keys are token ids")
    bias = {int(key): value for key, value in request.logit_bias.items()}
    check_ids(bias, card, param)
    return bias


def _for_engine(sampling: Sampling, card: Card, request: TextRequest) -> Sampling:
    """Refuse what the card's engine cannot honour. One that takes no grammars is given the format itself."""
    lacking = card.lacks(sampling)
    if lacking == "grammar":
        if not request.format or request.shape.calls != "never":
            raise unsupported(request.param("tools"), by_engine(card))
        if sampling.keep_special and not (card.stand_in or sampling.conversation):  # it would forbid the reasoning
            why = f'{by_engine(card)} while the model may think; set {request.param("reasoning_effort")} to "none"'
            raise unsupported(request.format.param, why)
        return _for_engine(remote.with_format(sampling, request.format, card), card, request)
    if lacking == "prompt_logprobs":
        raise unsupported(request.param("echo"), f"{by_engine(card)} together with {request.param('logprobs')}")
    if lacking:
        raise unsupported(request.param(lacking), by_engine(card))
    return sampling
