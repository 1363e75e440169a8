"""The tasks that answer with the model's own output: completion and chat."""

from msgspec.structs import replace

from headrace.messages import Choice, Job, Result, Usage
from headrace_worker.tasks.context import TaskContext
from headrace_worker.tasks.labels import score_labels


async def chat(job: Job, context: TaskContext) -> Result:
    """Complete a prompt that the gateway has put through the chat template, and tell what its recordings said."""
    result = await (_classify(job, context) if "labels" in job.options else completion(job, context, "chat"))
    if job.given is None:
        return result
    heard = {"transcribed": [choice.text for choice in job.given.choices]}
    return replace(result, choices=[replace(choice, details=choice.details | heard) for choice in result.choices])


async def _classify(job: Job, context: TaskContext) -> Result:
    """Answer with the most probable of the job's labels, and with the probability of each."""
    labels, spellings, n = job.options["labels"], job.sampling.forced, job.sampling.n
    scores = await score_labels(context, job.tokens, spellings)
    label, probabilities = labels[scores.winner], scores.by_label(labels)
    details = {"confidence": probabilities[label], "probabilities": probabilities}
    choice = Choice(index=0, task="chat", text=label, finish="stop", details=details)
    usage = Usage(len(job.tokens), n * len(spellings[scores.winner]), scores.cached_tokens)
    return Result([replace(choice, index=job.first_choice + number) for number in range(n)], usage)


async def completion(job: Job, context: TaskContext, task: str = "completion") -> Result:
    samples = await context.sample(job.tokens, job.sampling, visible=True)
    choices = [
        Choice(
            index=job.first_choice + number,
            task=task,
            text=sample.text,
            finish=sample.finish or "length",
            stop_string=sample.received.stop_string,
            logprobs=sample.logprobs,
            prompt_logprobs=sample.received.prompt_logprobs,
        )
        for number, sample in enumerate(samples)
    ]
    made = sum(sample.usage.completion_tokens for sample in samples)
    return Result(choices, replace(samples[0].usage, completion_tokens=made))
