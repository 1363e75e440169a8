"""A settled answer as one of OpenAI's completion objects."""

from headrace.messages import Choice, Result, Usage, encode
from headrace.protocols.openai.choices import ChoiceWriter, Form, Json
from headrace.requests.errors import NO_RETRY, ApiError
from headrace.requests.offload import computed

_FEW_LOGPROBS = 256


def completion(form: Form, answer: Result) -> Json:
    choices = []
    for job, outline in enumerate(form.request.outlines):
        own = answer.choices[outline.first_choice : outline.first_choice + outline.choices]
        for choice in own:
            writer = ChoiceWriter(form, job, choice.index)
            fields = writer.piece(choice.text, choice.logprobs, own[0].prompt_logprobs, choice.finish)
            if "delta" in fields:
                fields = {"index": choice.index, "message": _message(fields.pop("delta"))} | fields
            choices.append(with_extras(form, fields, extras(choice)))
    return form.envelope(streamed=False) | {"choices": choices, "usage": usage(answer.usage)}


async def encoded(form: Form, answer: Result) -> bytes:
    logprobs = sum(len(choice.logprobs) + len(choice.prompt_logprobs) for choice in answer.choices)
    return await computed(lambda: encode(completion(form, answer)), long=logprobs > _FEW_LOGPROBS)


def extras(choice: Choice) -> Json:
    return choice.details | {"error": choice.error} if choice.error else choice.details


def with_extras(form: Form, fields: Json, extra: Json) -> Json:
    """In a chat, speech belongs to the message. It is not kept for later turns, so it has already expired."""
    if not (form.shape.chat and "audio" in extra):
        return fields | extra
    request, where = form.request, "delta" if "delta" in fields else "message"
    audio = {"id": f"audio_{request.uid}_{fields['index']}", "expires_at": int(request.created), **extra["audio"]}
    rest = {name: value for name, value in extra.items() if name != "audio"}
    return fields | rest | {where: fields[where] | {"audio": audio}}


def usage(counts: Usage) -> Json:
    return {
        "prompt_tokens": counts.prompt_tokens,
        "completion_tokens": counts.completion_tokens,
        "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
    }


def failure(answer: Result) -> ApiError:
    """For a request of which every prompt failed. The queue has already tried again where that could help."""
    first = answer.choices[0]
    status = 422 if first.task == "graph" else 500  # the solver fails only for what its prompt asks
    return ApiError(status, f"prompt 0 failed: {first.error}", code="generation_failed", headers=NO_RETRY)


def _message(delta: Json) -> Json:
    for call in delta.get("tool_calls", ()):
        del call["index"]
    content = delta["content"] or (None if "tool_calls" in delta else "")
    return delta | {"content": content, "refusal": None}
