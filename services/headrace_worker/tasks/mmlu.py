"""Multiple choice: a vote among samples that see the options in different orders, or the options' probabilities."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from headrace.messages import Choice, Job, Result, Sampling, Usage
from headrace.routing.questions import Question, read_question
from headrace.tasks.errors import TaskError
from headrace_worker.tasks import thinking
from headrace_worker.tasks.context import Sample, TaskContext, later_prompt
from headrace_worker.tasks.labels import MOST_ALTERNATIVES, Scores, score_labels

LEAD = "The answer is ("
_VERDICT_TOKENS = 12
_OTHER_OPENINGS = 4  # tokens such as "The" compete with the labels for a place among the logprobs


class _Rotation(NamedTuple):
    """The question with its options turned round, so that label `i` has the client's option `order[i]`."""

    order: list[int]
    question: Question
    prompt: list[int]


class _Tally:
    """The votes so far, by the client's options. Each rotation has a weight of 1, which its samples share."""

    def __init__(self, options: int, rotations: int) -> None:
        self.votes: Counter[int] = Counter()
        self.weights = [0.0] * options
        self.uncast = float(rotations)

    @property
    def settled(self) -> bool:
        first, second, *_ = sorted(self.weights, reverse=True)
        return round(first - second - self.uncast, 9) > 0

    @property
    def winner(self) -> int:
        """The option with the most weight. Among equals it has the most votes, and then was named first."""
        named = [option for option, _ in self.votes.most_common()]
        return max([*named, *range(len(self.weights))], key=lambda option: round(self.weights[option], 9))


async def run(job: Job, context: TaskContext) -> Result:
    question = read_question(job.text)
    if question is None:
        raise TaskError("the prompt is not a multiple-choice question with 2 to 26 options")
    details: dict[str, object] = {}
    if job.options.get("method") == "score":
        scores = await _score(question, context, job.tokens, LEAD)
        winner, usage = scores.winner, Usage(len(job.tokens), 1, scores.cached_tokens)
    else:
        tally, usage = await _vote(question, job, context)
        if not tally.votes:
            raise TaskError("the model named none of the options, even when it was asked again")
        winner, scores = tally.winner, Scores([weight / sum(tally.weights) for weight in tally.weights], 0)
        details["votes"] = {question.labels[option]: count for option, count in tally.votes.most_common()}
    details["probabilities"] = scores.by_label(question.labels)
    text = f"{LEAD}{question.labels[winner]})"
    return Result([Choice(index=job.first_choice, task="mmlu", text=text, finish="stop", details=details)], usage)


async def _vote(question: Question, job: Job, context: TaskContext) -> tuple[_Tally, Usage]:
    """Sample one rotation after another, until no other option can catch up."""
    rotations = list(_rotations(question, job, context))
    tally, usage = _Tally(len(question.options), len(rotations)), Usage()
    weighs = job.sampling.n > 1 and "logprobs" not in context.card.unsupported
    logprobs = min(len(question.options) + _OTHER_OPENINGS, MOST_ALTERNATIVES) if weighs else None
    sampling = thinking.with_markers(replace(job.sampling, logprobs=logprobs), context.tokenizer)
    for number, rotation in enumerate(rotations):
        samples = len(range(number, job.sampling.n, len(rotations)))
        usage += await _poll(rotation, replace(sampling, n=samples), context, tally)
        if tally.settled:
            break
    return tally, usage


def _rotations(question: Question, job: Job, context: TaskContext) -> Iterator[_Rotation]:
    """The client's order, then others at even steps. A full turn gives each option each label once."""
    options = list(range(len(question.options)))
    yield _Rotation(options, question, job.tokens)
    turns = min(job.sampling.n, len(options))
    for turn in range(1, turns):
        shift = turn * len(options) // turns
        order = options[shift:] + options[:shift]
        if (turned := question.reordered(order)) is None:
            return
        if prompt := later_prompt(job, context, turned[0]):
            yield _Rotation(order, turned[1], prompt)


async def _poll(rotation: _Rotation, sampling: Sampling, context: TaskContext, tally: _Tally) -> Usage:
    """Add one rotation's samples to the tally, the shortest first."""
    made = 0
    with context.generate(rotation.prompt, sampling) as call:
        async for sample in call:
            if not sample.finish:
                continue
            option = rotation.question.named_in(thinking.answer_in(sample.text, context.tokenizer))
            if option is None:
                shares, cost = await _make_choose(rotation, context, sample)
                option = max(shares, key=shares.__getitem__, default=None)
                made += cost
            else:
                shares = _shares(rotation.question, option, sample, context)
            if option is not None:
                tally.votes[rotation.order[option]] += 1
            for each, share in shares.items():
                tally.weights[rotation.order[each]] += share / sampling.n
            tally.uncast -= 1 / sampling.n
            made += sample.usage.completion_tokens
            if tally.settled:
                break
    counted = next((sample for sample in call.samples if sample.reported), call.samples[0])
    return replace(counted.usage, completion_tokens=made)


def _shares(question: Question, named: int, sample: Sample, context: TaskContext) -> dict[int, float]:
    """Divide a sample's vote by the labels' probabilities at the token where it named its option.

    The option has it all if there is no such token, as when the reply gives the option's text and no label.
    """
    options = {label: option for option, label in enumerate(question.labels)}

    def option_of(token: int) -> int | None:
        return options.get(context.tokenizer.decode([token]).strip(" \n*([.)]"))

    for length, logprob in enumerate(sample.logprobs, start=1):
        if option_of(logprob.token) != named:
            continue
        said = thinking.answer_in("".join(sample.received.texts[:length]), context.tokenizer)
        if question.named_in(said) == named:
            weights: dict[int, float] = {}
            for token, value in (dict(logprob.top) | {logprob.token: logprob.logprob}).items():
                if (option := option_of(token)) is not None:
                    weights[option] = weights.get(option, 0) + math.exp(value)
            with suppress(ZeroDivisionError):  # a logit bias can make the model write what it gave no chance
                return {option: weight / sum(weights.values()) for option, weight in weights.items()}
    return {named: 1.0}


async def _make_choose(rotation: _Rotation, context: TaskContext, sample: Sample) -> tuple[dict[int, float], int]:
    """Have a reply that named no option go on to name one. Returns each option's share, and the tokens it took."""
    lead = f"\n{LEAD}" if sample.text.strip() else LEAD
    if thinking.unfinished(sample.text, context.tokenizer):
        lead = f"\n{thinking.form_of(context.tokenizer).end}\n{lead}"
    if "allowed" in context.card.unsupported:  # it cannot be held to the labels, and so may still name none
        prompt = rotation.prompt + thinking.tokens_of(sample.text + lead, context.tokenizer)
        [verdict] = await context.sample(prompt, Sampling(max_tokens=_VERDICT_TOKENS, temperature=0, stop=("\n",)))
        option = rotation.question.named_in(verdict.text if LEAD in verdict.text else LEAD + verdict.text)
        return {} if option is None else {option: 1.0}, verdict.usage.completion_tokens
    said = [token for token in sample.tokens if token not in context.card.eos_tokens]
    scores = await _score(rotation.question, context, rotation.prompt + said, lead)
    return dict(enumerate(scores.probabilities)), 1


async def _score(question: Question, context: TaskContext, prompt: list[int], lead: str) -> Scores:
    """Work out each option's probability of following `lead`."""
    spellings = [tuple(context.tokenizer.encode(lead + label, add_special=False)) for label in question.labels]
    return await score_labels(context, prompt[: context.card.context - max(map(len, spellings))], spellings)
