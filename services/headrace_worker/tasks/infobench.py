"""An open instruction: a draft, then a refinement of it against the instruction, unless it is found to need none."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from headrace.messages import Choice, Finish, Job, Result, Sampling, Usage
from headrace_worker.tasks import thinking
from headrace_worker.tasks.context import TaskContext, later_prompt
from headrace_worker.tasks.prose import echoes, loop_start, refinement_prompt, reminder_prompt
from headrace_worker.tasks.rules import Rule, broken_by, read_rules

_CHECK_EVERY = 16  # tokens
_REDRAW_PENALTY = 1.15  # what looped once is likely to loop again
_REWRITES = 2  # of a draft that breaks a rule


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

    final, rules = draft, read_rules(job.text)
    if job.options.get("refine", True):
        if rules and draft.text:
            final, cost = await _rewrite(job, context, sampling, draft, rules)
        else:
            final, cost = await _revise(job, context, sampling, draft)
        usage += cost
    details: dict[str, object] = {"pass": "draft" if final is draft else "refinement"}
    if rules:
        details["unmet"] = [rule.demand for rule in broken_by(final.text, rules)]
    choice = Choice(index=job.first_choice, task="infobench", text=final.text, finish=final.finish, details=details)
    return Result([choice], usage)


async def _revise(job: Job, context: TaskContext, sampling: Sampling, draft: Pass) -> tuple[Pass, Usage]:
    """Have the model improve its draft by its own judgement. Returns the text that stands, and what was spent."""
    if not (prompt := later_prompt(job, context, refinement_prompt(job.text, draft.text))):
        return draft, Usage()
    revised = await _write(context, prompt, sampling)
    return revised if revised.finish == "stop" and _is_answer(revised, job, draft) else draft, revised.usage


async def _rewrite(
    job: Job, context: TaskContext, sampling: Sampling, draft: Pass, rules: list[Rule]
) -> tuple[Pass, Usage]:
    """Have the model write again, reminded of the rules that it has broken. The text that breaks the fewest stands.

    The model is not shown its draft, since a small one then copies it, faults and all.
    """
    best, usage = draft, Usage()
    unmet = missed = broken_by(draft.text, rules)
    for _ in range(_REWRITES):
        demands = [rule.demand for rule in rules if rule in missed]
        if not (unmet and (prompt := later_prompt(job, context, reminder_prompt(job.text, demands)))):
            break
        again = await _write(context, prompt, sampling)
        usage += again.usage
        broken = broken_by(again.text, rules)
        is_as_whole = again.finish == "stop" or best.finish == "length"
        if len(broken) < len(unmet) and is_as_whole and _is_answer(again, job, draft, demands):
            best, unmet = again, broken
        missed = missed + broken
    return best, usage


def _is_answer(later: Pass, job: Job, draft: Pass, demands: Iterable[str] = ()) -> bool:
    return bool(later.text) and not later.looped and not echoes(later.text, job.text, draft.text, demands)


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
