"""An open instruction: a draft, then a refinement of it against the instruction."""

from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from headrace.messages import Choice, Finish, Job, Result, Sampling, Usage
from headrace_worker.tasks import thinking
from headrace_worker.tasks.context import TaskContext
from headrace_worker.tasks.prose import echoes, loop_start, refinement_prompt

_CHECK_EVERY = 16  # tokens
_REDRAW_PENALTY = 1.15  # what looped once is likely to loop again


@dataclass(frozen=True)
class Pass:
    text: str  # without the repetition, where it looped
    finish: Finish
    looped: bool
    usage: Usage


async def run(job: Job, context: TaskContext) -> Result:
    sampling = thinking.with_markers(replace(job.sampling, n=1, logprobs=None), context.tokenizer)
    shown = job.options.get("draft", False)
    draft = await _write(context, job.tokens, sampling, shown)
    usage = draft.usage
    if draft.looped or not draft.text:
        penalized = replace(sampling, repetition_penalty=max(sampling.repetition_penalty, _REDRAW_PENALTY))
        again = await _write(context, job.tokens, sampling if context.card.lacks(penalized) else penalized, shown)
        usage += again.usage
        draft = max(again, draft, key=lambda it: (bool(it.text) and not it.looped, len(it.text)))

    final, stood = draft, "draft"
    if job.options.get("refine", True):
        now = datetime.fromisoformat(job.options["now"]) if "now" in job.options else None
        prompt = context.tokenizer.encode_instruction(refinement_prompt(job.text, draft.text), now)
        if context.card.count(prompt) < context.card.context:
            refined = await _write(context, prompt, sampling)
            usage += refined.usage
            if refined.text and refined.finish == "stop" and not echoes(refined.text, job.text, draft.text):
                final, stood = refined, "refinement"
    choice = Choice(
        index=job.first_choice, task="infobench", text=final.text, finish=final.finish, details={"pass": stood}
    )
    return Result([choice], usage)


async def _write(context: TaskContext, prompt: list[int], sampling: Sampling, shown: bool = False) -> Pass:
    """Stops at a loop, which counts as being cut short."""
    loop, text = None, ""
    with context.generate(prompt, sampling, draft=shown) as call:
        async for sample in call:
            if sample.finish or sample.length % _CHECK_EVERY == 0:
                text = thinking.answer_in(sample.text, context.tokenizer)
                if (loop := loop_start(text or sample.text)) is not None:
                    break
    [sample] = call.samples
    finish: Finish = "stop" if sample.finish == "stop" and loop is None else "length"
    return Pass(text[:loop].strip(), finish, loop is not None, sample.usage)
