"""The way from a parsed body to what the broker enqueues."""

import time

import msgspec
from msgspec.structs import replace

from headrace.broker.records import Submission
from headrace.catalog import TASKS
from headrace.media.store import MediaStore
from headrace.messages import Job, Outline, Request
from headrace.observability import tracing
from headrace.protocols.openai.bodies import ChatBody, CompletionBody, SpeechBody
from headrace.protocols.openai.parsing import Parsed
from headrace.requests.audio import Audio
from headrace.requests.errors import invalid
from headrace.requests.grammar import format_of
from headrace.requests.jobs import Jobs
from headrace.requests.media import inserts_of
from headrace.requests.models import Models
from headrace.requests.offload import SMALL, computed
from headrace.requests.prompts import prompts_of
from headrace.service import new_id
from headrace.settings.gateway import GatewaySettings
from headrace.tokenizer import TemplateError

_FEW_JOBS = 32


async def prepare(
    parsed: Parsed, tenant: str, settings: GatewaySettings, models: Models, store: MediaStore, uid: str = ""
) -> Submission:
    """Raises ApiError for whatever could not be answered. Only media are written, and nobody watches the result yet."""
    body, uid, audio = parsed.body, uid or new_id(), Audio(tenant, settings, models)
    files = audio.files
    if isinstance(body, ChatBody | CompletionBody):
        try:
            made = await _text_jobs(body, tenant, settings, models, audio, long=parsed.size > SMALL)
        except TemplateError as error:
            raise invalid("prompt", str(error)) from None
        jobs, outlines, shape = made.jobs, made.outlines, made.shape
    else:
        making = audio.speech(body) if isinstance(body, SpeechBody) else audio.transcription(body, parsed.upload)
        lane, job, shape = await making
        jobs, outlines = [(lane, job)], [Outline(lane.task, 0, 1, 0)]

    async def stored(job: Job) -> Job:
        kept = [await store.keep(media, files[media.digest], tenant, uid) for media in job.media]
        return replace(job, media=kept, then=[replace(stage, job=await stored(stage.job)) for stage in job.then])

    request = Request(
        uid=uid,
        id=parsed.name or f"{'chatcmpl' if shape.chat else 'cmpl'}-{uid}",
        tenant=tenant,
        created=time.time(),
        outlines=outlines,
        edge=msgspec.to_builtins(shape),
        trace=tracing.current(),
    )
    jobs = [(lane, await stored(job)) for lane, job in jobs] if files else jobs
    jobs = [(lane, _labelled(job, request)) for lane, job in jobs]
    return Submission(request, jobs, parsed.digest or uid, deadline_seconds=body.deadline_seconds)


def _labelled(job: Job, request: Request) -> Job:
    then = [replace(stage, job=_labelled(stage.job, request)) for stage in job.then]
    return replace(job, request_id=request.id, trace=request.trace, then=then)


async def _text_jobs(
    body: ChatBody | CompletionBody, tenant: str, settings: GatewaySettings, models: Models, audio: Audio, long: bool
) -> Jobs:
    """The files that they refer to join `audio.files`."""
    if isinstance(body, ChatBody):
        model = await models.model(body.model)
        chat = body if model.card.audio else await audio.with_gaps(body)
        jobs, inserts = Jobs(chat, tenant, settings, model), await inserts_of(chat.messages, model.card, settings)
        long = long or bool(body.tools or format_of(body))
        await computed(lambda: jobs.add_chat(chat, inserts, audio.gaps), long=long)
        audio.files |= {insert.media.digest: insert.data for part in inserts.values() for insert in part}
        jobs.jobs = [await audio.around(chat, *jobs.jobs[0], jobs.shape)]
    else:
        prompts = await computed(lambda: prompts_of(body, settings), long=long)
        needs_model = any(TASKS[prompt.task].needs_model for prompt in prompts)
        jobs = Jobs(body, tenant, settings, await models.model(body.model) if needs_model else None)
        long = long or len(prompts) * (body.n or 1) > _FEW_JOBS or bool(format_of(body))
        await computed(lambda: jobs.add_prompts(body, prompts), long=long)
    return jobs
