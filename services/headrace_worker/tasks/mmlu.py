"""Multiple choice: a majority vote among samples, or the options' probabilities."""

import math
from collections import Counter
from itertools import takewhile

from msgspec.structs import replace

from headrace.messages import Choice, Job, Result, Sampling, Usage
from headrace.routing.questions import Question, read_question
from headrace_worker.tasks import thinking
from headrace_worker.tasks.context import Sample, TaskContext, TaskError

LEAD = "The answer is ("
_VERDICT_TOKENS = 12


async def run(job: Job, context: TaskContext) -> Result:
    question = read_question(job.text)
    if question is None:
        raise TaskError("the prompt is not a multiple-choice question with 2 to 10 options")
    details: dict[str, object]
    if job.options.get("method") == "score":
        shares, cached = await _weigh(question, context, job.tokens, LEAD)
        winner = shares.index(max(shares))
        usage = Usage(len(job.tokens), 1, cached)
        details = {"probabilities": dict(zip(question.labels, (round(share, 6) for share in shares), strict=True))}
    else:
        votes, usage = await _vote(question, job, context)
        if not votes:
            raise TaskError("the model named none of the options, even when it was asked again")
        winner = votes.most_common(1)[0][0]  # among equals, the option that was named first
        details = {"votes": {question.labels[option]: count for option, count in votes.most_common()}}
    text = f"{LEAD}{question.labels[winner]})"
    return Result([Choice(index=job.first_choice, task="mmlu", text=text, finish="stop", details=details)], usage)


async def _vote(question: Question, job: Job, context: TaskContext) -> tuple[Counter[int], Usage]:
    votes: Counter[int] = Counter()
    made = done = 0
    sampling = thinking.with_markers(replace(job.sampling, logprobs=None), context.tokenizer)
    with context.generate(job.tokens, sampling) as call:
        async for sample in call:
            if not sample.finish:
                continue
            option = question.named_in(thinking.answer_in(sample.text, context.tokenizer))
            if option is None:
                option, cost = await _make_choose(question, job, context, sample)
                made += cost
            if option is not None:
                votes[option] += 1
            made += sample.usage.completion_tokens
            done += 1
            first, second, *_ = [count for _, count in votes.most_common(2)] + [0, 0]
            if first > second + job.sampling.n - done:
                break
    counted = next((sample for sample in call.samples if sample.reported), call.samples[0])
    return votes, replace(counted.usage, completion_tokens=made)


async def _make_choose(question: Question, job: Job, context: TaskContext, sample: Sample) -> tuple[int | None, int]:
    """The option that a reply which named none goes on to name, and the tokens that this took."""
    lead = f"\n{LEAD}" if sample.text.strip() else LEAD
    if thinking.unfinished(sample.text, context.tokenizer):
        lead = f"\n{thinking.form_of(context.tokenizer).end}\n{lead}"
    if "allowed" in context.card.unsupported:  # it cannot be held to the labels, and so may still name none
        prompt = job.tokens + thinking.tokens_of(sample.text + lead, context.tokenizer)
        [verdict] = await context.complete(prompt, Sampling(max_tokens=_VERDICT_TOKENS, temperature=0, stop=("\n",)))
        option = question.named_in(verdict.text if LEAD in verdict.text else LEAD + verdict.text)
        return option, verdict.usage.completion_tokens
    said = [token for token in sample.tokens if token not in context.card.eos_tokens]
    shares, _ = await _weigh(question, context, job.tokens + said, lead)
    return shares.index(max(shares)), 1


async def _weigh(question: Question, context: TaskContext, prompt: list[int], lead: str) -> tuple[list[float], int]:
    """Each option's probability of following `lead`, and the prompt's cached tokens."""
    spellings = [context.tokenizer.encode(f"{lead}{label})", add_special=False) for label in question.labels]
    prompt = prompt[: context.card.context - max(map(len, spellings))]
    shares = [1.0] * len(spellings)
    cached = []

    # One pass tells letters apart. Labels that begin alike, as 1 and 10 may, take another.
    async def split(options: list[int]) -> None:
        columns = zip(*(spellings[option] for option in options), strict=False)
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        next_token = {option: spellings[option][len(shared)] for option in options}
        allowed = tuple(dict.fromkeys(next_token.values()))
        sampling = Sampling(max_tokens=1, temperature=0, allowed=allowed, logprobs=len(allowed), ignore_eos=True)
        [sample] = await context.complete(prompt + shared, sampling)
        cached.append(min(sample.received.cached_tokens, len(prompt)))
        for token, logprob in sample.logprobs[0].top:
            alike = [option for option in options if next_token[option] == token]
            for option in alike:
                shares[option] *= math.exp(logprob)
            if len(alike) > 1:
                await split(alike)

    await split(list(range(len(spellings))))
    return shares, cached[0]
