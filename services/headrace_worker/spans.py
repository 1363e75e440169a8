"""What traces say of a job and of its calls to the model. The `gen_ai` names are OpenTelemetry's."""

import time
from collections.abc import Iterable

from headrace.lanes import Lane
from headrace.messages import Finish, Job, Sampling, Usage
from headrace.observability import tracing
from headrace.observability.tracing import Attributes, Span


def operation_of(task: str) -> str:
    if task == "embedding":
        return "embeddings"
    return task if task in ("chat", "transcription", "speech", "rerank") else "text_completion"


def job_span(job: Job, ref: str, lane: Lane, waited: float | None) -> Span:
    """Make the span of one run of a job on one worker.

    A run that continues a journal has no `waited`, since that time was another run's.
    """
    if job.trace is None:
        return Span()
    attributes: Attributes = {
        tracing.REQUEST_ID: job.request_id,
        "headrace.job": ref,
        "headrace.task": lane.task,
        "headrace.priority": lane.priority,
        "headrace.tenant": lane.tenant,
    }
    if waited is not None:
        with tracing.span(f"queue {lane.task}", job.trace, start=time.time() - waited) as queue:
            queue.note(attributes)
    span = tracing.span(f"run {lane.task}", job.trace, "consumer")
    span.note({**attributes, "headrace.continued": waited is None})
    return span


def model_span(operation: str, model: str) -> Span:
    span = tracing.span(f"{operation} {model}", tracing.current())
    span.note({"gen_ai.operation.name": operation, "gen_ai.provider.name": "headrace", "gen_ai.request.model": model})
    return span


class CallSpan:
    """The span of a model call, from when the engine is asked. Replayed tokens were counted by an earlier worker."""

    def __init__(self, operation: str, model: str, sampling: Sampling, replayed: int) -> None:
        self._span, self._began, self._replayed = model_span(operation, model), time.monotonic(), replayed
        self._span.note(
            {
                "gen_ai.request.max_tokens": sampling.max_tokens,
                "gen_ai.request.choice.count": sampling.n,
                "gen_ai.request.temperature": float(sampling.temperature),
                "gen_ai.request.top_p": float(sampling.top_p),
                "headrace.replayed_tokens": replayed,
            }
        )

    def first_token(self) -> None:
        self._span.event("first token")
        self._span.note({"gen_ai.response.time_to_first_chunk": time.monotonic() - self._began})

    def end(self, usage: Usage, finishes: Iterable[Finish | None], error: BaseException | None) -> None:
        self._span.note(
            {
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
                "gen_ai.usage.output_tokens": max(usage.completion_tokens - self._replayed, 0),
                "gen_ai.response.finish_reasons": [finish or "abort" for finish in finishes],
            }
        )
        self._span.end(error)
