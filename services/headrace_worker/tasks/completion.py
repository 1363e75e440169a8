"""Plain generation."""

from msgspec.structs import replace

from headrace.messages import Choice, Job, Result
from headrace_worker.tasks.context import TaskContext


async def run(job: Job, context: TaskContext, task: str = "completion") -> Result:
    samples = await context.complete(job.tokens, job.sampling, visible=True)
    choices = [
        Choice(
            index=job.first_choice + number,
            task=task,
            text=sample.text,
            finish=sample.finish or "length",
            logprobs=sample.logprobs,
            prompt_logprobs=sample.received.prompt_logprobs,
        )
        for number, sample in enumerate(samples)
    ]
    made = sum(sample.usage.completion_tokens for sample in samples)
    return Result(choices, replace(samples[0].usage, completion_tokens=made))
