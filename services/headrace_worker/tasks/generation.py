"""The tasks that answer with the model's own output: completion and chat."""

from msgspec.structs import replace

from headrace.messages import Choice, Job, Result
from headrace_worker.tasks.context import TaskContext


async def chat(job: Job, context: TaskContext) -> Result:
    """Complete a prompt that the gateway has put through the chat template, and tell what its recordings said."""
    result = await completion(job, context, "chat")
    if job.given is None:
        return result
    heard = {"transcribed": [choice.text for choice in job.given.choices]}
    return replace(result, choices=[replace(choice, details=heard) for choice in result.choices])


async def completion(job: Job, context: TaskContext, task: str = "completion") -> Result:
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
