"""Multiple choice: a majority vote among samples, or the options' probabilities."""

from collections import Counter

from msgspec.structs import replace

from headrace.messages import Choice, Job, Result, Sampling, Usage
from headrace.routing.questions import Question, read_question
from headrace.tasks.errors import TaskError
from headrace_worker.tasks import thinking
from headrace_worker.tasks.context import Sample, TaskContext
from headrace_worker.tasks.labels import Scores, score_labels

LEAD = "The answer is ("
_VERDICT_TOKENS = 12


async def run(job: Job, context: TaskContext) -> Result:
    question = read_question(job.text)
    if question is None:
        raise TaskError("the prompt is not a multiple-choice question with 2 to 26 options")
    details: dict[str, object]
    if job.options.get("method") == "score":
        scores = await _score(question, context, job.tokens, LEAD)
        winner, usage = scores.winner, Usage(len(job.tokens), 1, scores.cached_tokens)
        details = {"probabilities": scores.by_label(question.labels)}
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
        [verdict] = await context.sample(prompt, Sampling(max_tokens=_VERDICT_TOKENS, temperature=0, stop=("\n",)))
        option = question.named_in(verdict.text if LEAD in verdict.text else LEAD + verdict.text)
        return option, verdict.usage.completion_tokens
    said = [token for token in sample.tokens if token not in context.card.eos_tokens]
    return (await _score(question, context, job.tokens + said, lead)).winner, 1


async def _score(question: Question, context: TaskContext, prompt: list[int], lead: str) -> Scores:
    """Work out each option's probability of following `lead`."""
    spellings = [tuple(context.tokenizer.encode(lead + label, add_special=False)) for label in question.labels]
    return await score_labels(context, prompt[: context.card.context - max(map(len, spellings))], spellings)
