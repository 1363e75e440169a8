"""Puts a request's answer together from what its jobs left."""

from headrace.broker.records import State
from headrace.messages import Choice, Entry, Finish, Outline, Result, Status, Usage


def assemble(state: State) -> tuple[Status, Result]:
    results = []
    for index, outline in enumerate(state.request.outlines):
        result = state.results.get(index)
        results.append(result or unfinished(outline, state.journals.get(index, []), state.failures.get(index)))
    choices = [choice for result in results for choice in result.choices]
    answer = Result(choices, sum((result.usage for result in results), Usage()))
    return state.cancelled or ("failed" if all(choice.error for choice in choices) else "completed"), answer


def unfinished(outline: Outline, journal: list[Entry], error: str | None) -> Result:
    """Make the result of a job that failed, or with no `error` was aborted. It keeps the text that was visible."""
    visible: list[list[Entry]] = [[] for _ in range(outline.choices)]
    for entry in journal:
        if entry.visible:
            visible[entry.choice].append(entry)
    # If every choice had finished, it was a later stage that failed, and each choice gets that error.
    later = bool(error) and all(entries and entries[-1].finish for entries in visible)
    choices = []
    for number, entries in enumerate(visible):
        cut: Finish = "error" if error else "abort"
        finish = (entries[-1].finish if entries and not later else None) or cut
        choices.append(
            Choice(
                index=outline.first_choice + number,
                task=outline.task,
                text="".join(entry.text for entry in entries),
                finish=finish,
                logprobs=[logprob for entry in entries for logprob in entry.logprobs],
                prompt_logprobs=entries[0].prompt_logprobs if entries else [],
                error=error if finish == "error" else None,
            )
        )
    made = sum(len(entry.tokens) for entry in journal)
    return Result(choices, Usage(outline.prompt_tokens, made, journal[0].cached_tokens if journal else 0))
