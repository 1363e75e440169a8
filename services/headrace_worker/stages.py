"""A job may pass through several lanes, as a spoken question does. Each stage is given the result of the one before."""

from msgspec.structs import replace

from headrace.messages import Job
from headrace_worker.engine.interface import Engine
from headrace_worker.tasks.context import TaskError


def with_transcripts(job: Job, engine: Engine) -> Job:
    """Fills the gaps in a prompt's text, and tokenizes it as if the words had been typed."""
    if not (job.given and "gaps" in job.options):
        return job
    text, card = job.text, engine.card
    for gap, choice in zip(job.options["gaps"], job.given.choices, strict=True):
        text = text.replace(gap, choice.text)
    tokens = engine.tokenizer.encode(text, add_special=False)
    longest = min(job.options["longest"], card.context - 1)
    if (count := card.count(tokens)) > longest:
        message = f"this model's maximum context length leaves a prompt {longest} tokens"
        raise TaskError(f"{message}, but with its recordings transcribed this one has {count}")

    marks = {job.tokens[start] for media in job.media for start, _ in media.spans}
    before, after = ([at for at, token in enumerate(each) if token in marks] for each in (job.tokens, tokens))
    if len(before) != len(after):
        raise TaskError("a transcript has a special token that stands for media")
    moved = dict(zip(before, after, strict=True))
    media = [replace(it, spans=[(moved[start], length) for start, length in it.spans]) for it in job.media]
    sampling = replace(job.sampling, max_tokens=min(job.sampling.max_tokens, card.context - count))
    return replace(job, tokens=tokens, media=media, sampling=sampling)
