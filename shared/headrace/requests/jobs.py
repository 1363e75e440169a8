"""Checks a request against its model, and makes its jobs, with everything that decides their answers frozen in."""

import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from headrace.broker.records import Submission
from headrace.event_loop import SMALL, computed
from headrace.families import DEFAULT_CALL, DEFAULT_THOUGHT, thought_in
from headrace.lanes import Lane
from headrace.markers import unescape
from headrace.messages import DELEGATED, Card, Job, Media, ModelKind, Outline, Passages, Request, Sampling, Stage
from headrace.observability import tracing
from headrace.registry import TASKS, ChatOptions, Options, Task
from headrace.requests import openai_tokens, remote
from headrace.requests.chat_template import render
from headrace.requests.errors import ApiError, invalid, shown, unsupported
from headrace.requests.grammar import calling_of, grammar_of, texts_of
from headrace.requests.labels import prepare_confidence, spell_labels
from headrace.requests.media import Attachments, MediaStore, with_spans
from headrace.requests.models import Models, by_engine, check_ids, need_tokenizer
from headrace.requests.prompts import Prompt, prompts_of, text_task
from headrace.requests.request import (
    AnyRequest,
    BaseRequest,
    ChatRequest,
    CompletionRequest,
    Echo,
    EmbeddingRequest,
    Forms,
    Message,
    PoolingRequest,
    SpeechRequest,
    TextRequest,
    TranscriptionRequest,
)
from headrace.requests.schemas import check_of
from headrace.service import new_id
from headrace.settings.common import listed
from headrace.settings.gateway import GatewaySettings
from headrace.tokenizer import WINDOW, TemplateError, Tokenizer

R = TypeVar("R", bound=BaseRequest, covariant=True)

SEEDS = 2**63
_COMPLETION_TOKENS = 16  # the default length of a plain completion, as in OpenAI's API
_MAX_SPOKEN_CHOICES = 4
_FEW_JOBS = 32  # more than these are made on a thread
_MAX_GROWTH = 8  # jobs repeat parts of a body, and together may be this many times the largest body allowed
_NO_SAMPLING = Sampling(max_tokens=0)

_resolve = cache(resolve_name)
_lane = lru_cache(maxsize=4096)(Lane)  # a lane keeps its name, which is slow to spell


async def prepare(
    request: AnyRequest, tenant: str, settings: GatewaySettings, models: Models, store: MediaStore, uid: str = ""
) -> Submission:
    """Make what the broker enqueues, and complete `request.shape`. Only media are stored here, after every check."""
    uid = uid or new_id()
    id, attachments = request.name or request.id_prefix + uid, Attachments(settings)
    builder: JobBuilder[Any] = JobBuilder(request, id, tenant, settings, attachments)
    if isinstance(request, ChatRequest):
        await _add_conversation(builder, models)
    elif isinstance(request, CompletionRequest):
        await _add_prompts(builder, models)
    elif isinstance(request, PoolingRequest):
        await _add_passages(builder, models)
    else:
        await _add_audio(builder, models)

    async def with_files(job: Job) -> Job:
        media = [await store.keep(it, attachments.files[it.digest], tenant, uid) for it in job.media]
        return replace(job, media=media, then=[replace(it, job=await with_files(it.job)) for it in job.then])

    jobs = [(lane, await with_files(job)) for lane, job in builder.jobs] if attachments.files else builder.jobs
    edge, trace = msgspec.to_builtins(request.shape), tracing.current()
    record = Request(
        uid=uid, id=id, tenant=tenant, created=time.time(), outlines=builder.outlines, edge=edge, trace=trace
    )
    digest = request.digest or uid
    return Submission(record, jobs, digest, deadline_seconds=request.deadline_seconds, input=request.stored_input)


async def _add_conversation(builder: "JobBuilder[ChatRequest]", models: Models) -> None:
    """Add a chat's one job. Recordings to transcribe and an answer to speak become stages before and after it."""
    request, attachments, n = builder.request, builder.attachments, builder.request.sampling.n
    task = text_task("chat" if request.task is None else request.task, await models.custom_tasks(request.task))
    if "messages" not in task.takes:
        raise invalid("task", f"chat is never routed, so its task cannot be {task.name}; use /v1/completions")
    if n > builder.settings.max_choices:
        raise invalid("n", f"n is {n}, and the limit is {builder.settings.max_choices}")
    if request.speech and n > _MAX_SPOKEN_CHOICES:
        raise invalid("n", f"n is {n}, and the limit for spoken answers is {_MAX_SPOKEN_CHOICES}")
    await builder.load_model(models)
    if not builder.card.audio:
        await attachments.receive_for_transcription(request, models)
    await attachments.receive_inserts(request, builder.card)
    slow = request.size > SMALL or bool(request.tools or request.format)
    await computed(lambda: builder.prepare(Prompt(task)), long=slow)

    async def stage(kind: ModelKind, param: str) -> tuple[Lane, Job]:
        own = JobBuilder(request, builder.request_id, builder.tenant, builder.settings, attachments)
        own.card = await models.card_of_kind(kind, param=param)
        own.prepare(Prompt(TASKS[kind]))
        return own.jobs[0]

    before = [await stage("transcription", "model")] if attachments.recordings else []
    after = [await stage("speech", request.param("speech"))] if request.speech else []
    if before or after:
        (lane, first), *later = before + builder.jobs + after
        builder.jobs = [(lane, replace(first, then=[Stage(its_lane.name, job) for its_lane, job in later]))]
        request.shape.staged = True


async def _add_prompts(builder: "JobBuilder[CompletionRequest]", models: Models) -> None:
    request = builder.request
    custom, most = await models.custom_tasks(request.task), builder.settings.max_choices
    prompts = await computed(lambda: prompts_of(request, most, custom), long=request.size > SMALL)
    if custom and request.model not in (None, "", "auto"):
        await models.card_of_kind("text", request.model)
    if any(prompt.task.needs for prompt in prompts):
        await builder.load_model(models)

    def prepare_all() -> None:
        if request.format:
            builder.sampling = replace(builder.sampling, grammar=grammar_of(request, builder.tokenizer))
        for prompt in prompts:
            builder.prepare(prompt)

    slow = request.size > SMALL or len(prompts) * request.sampling.n > _FEW_JOBS or bool(request.format or custom)
    await computed(prepare_all, long=slow)


async def _add_audio(builder: "JobBuilder[TranscriptionRequest | SpeechRequest]", models: Models) -> None:
    request, kind = builder.request, builder.request.kind
    text = request.text if isinstance(request, SpeechRequest) else ""
    if isinstance(request, SpeechRequest) and not any(character.isalnum() for character in text):
        raise invalid(request.param("text"), f"{request.param('text')} is {shown(text)}, which has nothing to say")
    await builder.load_card(models, kind)
    if isinstance(request, TranscriptionRequest):
        await builder.attachments.receive_recording(request.recording, request.param("recording"))
    builder.prepare(Prompt(TASKS[kind], text=text))


async def _add_passages(builder: "JobBuilder[PoolingRequest]", models: Models) -> None:
    request, param, limit = builder.request, builder.request.param("texts"), builder.settings.max_choices
    count = len(request.tokens if isinstance(request, EmbeddingRequest) and request.tokens else request.texts)
    if count > limit:
        raise invalid(param, f"{param} has {count} entries, and the limit is {limit}; send them in several requests")
    await builder.load_card(models, request.kind)
    builder.tokenizer = await models.tokenizer(builder.card.tokenizer)
    stands_in = request.model_is_alias and request.model != builder.card.model
    if isinstance(request, EmbeddingRequest) and request.tokens and stands_in and request.add_special_tokens is None:
        request.texts, request.tokens = await openai_tokens.decoded(request.tokens, param), []
    await computed(lambda: builder.prepare(Prompt(TASKS[request.kind])), long=request.size > SMALL)


def prepare_chat(builder: "JobBuilder[ChatRequest | CompletionRequest]", prompt: Prompt) -> None:
    """Add one job for all the choices, with the conversation put through the model's chat template."""
    request, card, tokenizer = builder.request, builder.card, builder.tokenizer
    chat = request if isinstance(request, ChatRequest) else ChatRequest(messages=[Message("user", [prompt.text])])
    if chat.confidence:
        prepare_confidence(chat, card)
    if remote.goes_as_messages(chat, card, tokenizer):
        return _add_messages(builder, prompt, chat)
    if isinstance(request, CompletionRequest):
        # A plain completion has no place for reasoning, and without its special tokens nobody could tell it apart.
        if tokenizer.has_special_thought:
            chat.reasoning_effort = "none"
        return _add_verbatim(builder, prompt._replace(text=render(tokenizer, chat).text), None, chat=True)
    for name in ("template_variables", "reasoning_effort", "continues"):
        if getattr(request, name) not in (None, {}, "none", False):
            need_tokenizer(card, request.param(name))
    calling, attachments = calling_of(request, tokenizer), builder.attachments
    text, thinking = render(tokenizer, request, attachments)
    request.shape.thinking = thinking
    request.shape.calls = "never" if not calling else "instead" if request.format else "anywhere"
    keep_special = bool(calling) or thinking != "never"
    request.shape.forms = Forms(
        thought=thought_in(tokenizer.vocabulary.chat_template or "") or DEFAULT_THOUGHT,
        call=calling.form if calling else DEFAULT_CALL,
        hidden=tokenizer.reply_markers if keep_special and not request.format else (),
        texts=texts_of(calling) if calling else {},
    )

    builder.refuse_vast(prompt, text, chat=True)
    gaps = list(attachments.gaps.values())
    tokens = tokenizer.encode_chat(re.sub("|".join(gaps), "", text) if gaps else text)
    sampling = replace(builder.sampling, max_tokens=builder.max_tokens(prompt, tokens), keep_special=keep_special)
    media = with_spans(attachments.all_inserts(), tokens, request.param("messages"))
    plain, longest = unescape(text) if gaps else "", builder.settings.max_prompt_tokens or card.context
    options = ChatOptions(gaps, longest, None if text == plain else text) if gaps else ChatOptions()
    if request.confidence:
        labels = spell_labels(request, tokenizer, text, room=card.context - len(tokens))
        sampling, options.labels = replace(sampling, forced=tuple(labels), grammar=DELEGATED), [*labels.values()]
        request.shape.thinking, request.shape.forms = "never", Forms()  # a label is never read for markers
    else:
        sampling = replace(sampling, grammar=grammar_of(request, tokenizer, calling, thinking))
    builder.add(prompt.task, plain, tokens, sampling, options, media, choices=sampling.n)


def _add_messages(builder: "JobBuilder[Any]", prompt: Prompt, chat: ChatRequest) -> None:
    """Add a chat's job for a remote server, which applies its own template and finds the tool calls itself."""
    request, card, tokenizer = builder.request, builder.card, builder.tokenizer
    if isinstance(request, CompletionRequest) and (request.echo or request.sampling.logprobs is not None):
        raise unsupported(request.param("echo" if request.echo else "logprobs"), f"{by_engine(card)} for the task chat")
    calling = calling_of(chat, tokenizer)
    conversation = remote.conversation_of(chat, calling, card, tokenizer)
    grammar = grammar_of(request, tokenizer, calling)
    if chat is request:
        request.shape.thinking, request.shape.calls = "possible", "anywhere" if calling else "never"
    builder.refuse_vast(prompt, text := remote.text_of(conversation), chat=False)
    tokens = tokenizer.encode(text, add_special=False)
    sampling = replace(
        builder.sampling,
        max_tokens=builder.max_tokens(prompt, tokens),
        grammar=grammar if request.format else DELEGATED,
        conversation=conversation,
        keep_special=chat is request,
    )
    builder.add(prompt.task, "", tokens, sampling, choices=sampling.n)


def prepare_completion(builder: "JobBuilder[CompletionRequest]", prompt: Prompt) -> None:
    """Add one job for all the choices, with the prompt as the client wrote it."""
    _add_verbatim(builder, prompt, _COMPLETION_TOKENS, chat=False)


def _add_verbatim(builder: "JobBuilder[Any]", prompt: Prompt, default_length: int | None, chat: bool) -> None:
    request: CompletionRequest = builder.request
    if not request.add_special_tokens:
        need_tokenizer(builder.card, request.param("add_special_tokens"))
    if prompt.tokens:
        need_tokenizer(builder.card, request.param("prompts"), "as token ids ")
    builder.refuse_vast(prompt, prompt.text, chat)
    if chat:
        tokens = builder.tokenizer.encode_chat(prompt.text)
    else:
        tokens = prompt.tokens or builder.tokenizer.encode(prompt.text, add_special=request.add_special_tokens)
    sampling = replace(builder.sampling, max_tokens=builder.max_tokens(prompt, tokens, default_length))
    if request.echo:
        text = unescape(prompt.text) if chat else prompt.text or builder.tokenizer.decode(tokens, keep_special=True)
        request.shape.echoes.append(Echo(text, tokens[0]))
        builder.charge(len(text))
    builder.add(prompt.task, "", tokens, sampling, choices=sampling.n)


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
