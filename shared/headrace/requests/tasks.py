"""The default `prepare` function, and those of the vote, the refinement and the audio tasks.

The other tasks have theirs in generation.py, pooling.py and custom.py.
"""

import hashlib
from datetime import datetime

import msgspec
from msgspec.structs import replace

from headrace.messages import Card, Sampling
from headrace.registry import InfobenchOptions, MmluOptions, Options, SpeechOptions, TranscriptionOptions
from headrace.requests.builder import SEEDS, JobBuilder
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.models import by_engine
from headrace.requests.prompts import Prompt
from headrace.requests.request import ChatRequest, SpeechRequest, TextRequest, TranscriptionRequest


def prepare_default(builder: JobBuilder[TextRequest], prompt: Prompt) -> None:
    """Add a job for each choice, with the request's sampling parameters and the defaults of the task's options."""
    if prompt.task.needs:
        return add_instruction(builder, prompt)
    for _ in range(builder.request.sampling.n):
        builder.add(prompt.task, prompt.text)


def add_instruction(
    builder: JobBuilder[TextRequest],
    prompt: Prompt,
    options: Options | None = None,
    *,
    samples: int = 1,
    temperature: float = 1.0,
    max_tokens: int | None = None,
) -> None:
    """Add a job for each choice, with the prompt as one user turn.

    The keywords are the task's defaults: the request's temperature replaces this one, and its length can only lower
    this one.
    """
    builder.refuse_vast(prompt, builder.tokenizer.markers.escape(prompt.text), chat=True)
    tokens, request = builder.tokenizer.encode_instruction(prompt.text), builder.request
    sampling = replace(
        builder.sampling,
        n=samples,
        max_tokens=builder.max_tokens(prompt, tokens, max_tokens, cap=True),
        temperature=temperature if request.temperature is None else request.temperature,
    )
    for choice in range(request.sampling.n):
        builder.add(
            prompt.task, prompt.text, tokens, replace(sampling, seed=derived_seed(sampling.seed, choice)), options
        )


def derived_seed(seed: int, number: int) -> int:
    """A seed for one of several jobs or rows. Number 0 keeps the seed, so the first choice is the same for any n."""
    if number == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {number}".encode(), digest_size=8).digest()) % SEEDS


def _now() -> str:
    return datetime.now().isoformat(timespec="seconds")


def prepare_mmlu(builder: JobBuilder[TextRequest], prompt: Prompt) -> None:
    settings, asked = builder.settings, builder.request.task_options
    options = MmluOptions(asked.get("method", settings.mmlu_method), _now())
    if options.method == "score" and "allowed" in builder.card.unsupported:
        raise unsupported(builder.request.param("method"), f"as score {by_engine(builder.card)}; use vote")
    samples, temperature = asked.get("samples", settings.mmlu_samples), settings.mmlu_temperature
    add_instruction(
        builder, prompt, options, samples=samples, temperature=temperature, max_tokens=settings.mmlu_max_tokens
    )


def prepare_infobench(builder: JobBuilder[TextRequest], prompt: Prompt) -> None:
    settings = builder.settings
    refine = builder.request.task_options.get("refine", settings.infobench_refine)
    options = InfobenchOptions(refine, builder.request.task_options.get("draft"), _now())
    temperature, max_tokens = settings.infobench_temperature, settings.infobench_max_tokens
    add_instruction(builder, prompt, options, temperature=temperature, max_tokens=max_tokens)


def prepare_transcription(builder: JobBuilder[TranscriptionRequest | ChatRequest], prompt: Prompt) -> None:
    """Add one job for all the request's recordings. A chat's settings are for its answer, so they do not apply."""
    request, sampling, options = builder.request, Sampling(max_tokens=0, temperature=0.0), None
    if isinstance(request, TranscriptionRequest):
        sampling = replace(sampling, temperature=request.temperature, seed=(request.seed or 0) % SEEDS)
        options = TranscriptionOptions(_language_code(request, builder.card), request.prompt)
    builder.add(prompt.task, sampling=sampling, options=options, media=builder.attachments.recordings)


def _language_code(request: TranscriptionRequest, card: Card) -> str:
    """The code for a code, a tag such as en-US, or an English name. Empty if the model is to detect the language."""
    name = (request.language or "").strip().lower().replace("_", "-").partition("-")[0]
    if name in ("", "auto"):
        return ""
    for code, full in card.languages.items():
        if name in (code, full):
            return code
    param, known = request.param("language"), ", ".join(sorted(card.languages))
    raise invalid(param, f"{param} is {shown(request.language)}, but {card.model} knows only {known}")


def prepare_speech(builder: JobBuilder[SpeechRequest | ChatRequest], prompt: Prompt) -> None:
    """Add the job that speaks a text. In a chat it has none yet, and is given the answer by the stage before it."""
    request, speech, voices = builder.request, builder.request.speech, builder.card.voices
    assert speech
    voice = voices[0] if speech.voice is None else speech.voice
    if voice not in voices and voice.lower() in speech.aliases:
        voice = voices[speech.aliases.index(voice.lower()) % len(voices)]
    if voice not in voices:
        message = f"there is no voice {shown(voice)}; the voices are {', '.join(voices + speech.aliases)}"
        raise invalid(request.param("voice"), message)
    options = SpeechOptions(voice, speech.format, speech.speed)
    if isinstance(request, ChatRequest):
        options.thinking, options.calls = request.shape.thinking, request.shape.calls
        options.forms = msgspec.to_builtins(request.shape.forms) or None
    builder.add(prompt.task, prompt.text, options=options)
