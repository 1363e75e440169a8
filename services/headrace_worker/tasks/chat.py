"""Plain generation, from a prompt that the gateway has put through the chat template."""

from msgspec.structs import replace

from headrace.messages import Job, Result
from headrace_worker.tasks import completion
from headrace_worker.tasks.context import TaskContext


async def run(job: Job, context: TaskContext) -> Result:
    result = await completion.run(job, context, "chat")
    if job.given is None:
        return result
    heard = {"transcribed": [choice.text for choice in job.given.choices]}
    return replace(result, choices=[replace(choice, details=heard) for choice in result.choices])
