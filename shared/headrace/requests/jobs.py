"""Checks a request against its model, and makes its jobs, with everything that decides their answers frozen in."""

import time
from typing import Any

import msgspec
from msgspec.structs import replace

from headrace.broker.records import Submission
from headrace.event_loop import SMALL, computed
from headrace.lanes import Lane
from headrace.messages import Job, ModelKind, Request, Stage
from headrace.observability import tracing
from headrace.registry import TASKS
from headrace.requests import openai_tokens
from headrace.requests.builder import JobBuilder
from headrace.requests.constraints.grammar import grammar_of
from headrace.requests.errors import invalid, shown
from headrace.requests.media import Attachments, MediaStore
from headrace.requests.models import Models
from headrace.requests.prompts import Prompt, prompts_of, text_task
from headrace.requests.request import (
    AnyRequest,
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    PoolingRequest,
    SpeechRequest,
    TranscriptionRequest,
    work_of,
)
from headrace.service import new_id
from headrace.settings.gateway import GatewaySettings

_MAX_SPOKEN_CHOICES = 4
_FEW_JOBS = 32  # more than these are made on a thread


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
    edge, trace, outlines = msgspec.to_builtins(request.shape), tracing.current(), builder.outlines
    work = work_of(request, outlines[0].task)
    record = Request(
        uid=uid, id=id, tenant=tenant, created=time.time(), outlines=outlines, edge=edge, trace=trace, work=work
    )
    digest = request.digest or uid
    return Submission(record, jobs, digest, deadline_seconds=request.deadline_seconds, input=request.stored_input)


async def _add_conversation(builder: JobBuilder[ChatRequest], models: Models) -> None:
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


async def _add_prompts(builder: JobBuilder[CompletionRequest], models: Models) -> None:
    """Add the jobs of a completion, each prompt under the task that it names or is routed to."""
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


async def _add_audio(builder: JobBuilder[TranscriptionRequest | SpeechRequest], models: Models) -> None:
    """Add the job of a transcription, or of a text to speak."""
    request, kind = builder.request, builder.request.kind
    text = request.text if isinstance(request, SpeechRequest) else ""
    if isinstance(request, SpeechRequest) and not any(character.isalnum() for character in text):
        raise invalid(request.param("text"), f"{request.param('text')} is {shown(text)}, which has nothing to say")
    await builder.load_card(models, kind)
    if isinstance(request, TranscriptionRequest):
        await builder.attachments.receive_recording(request.recording, request.param("recording"))
    builder.prepare(Prompt(TASKS[kind], text=text))


async def _add_passages(builder: JobBuilder[PoolingRequest], models: Models) -> None:
    """Add the jobs of an embedding or reranking request."""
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
