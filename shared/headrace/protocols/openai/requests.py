"""Turns OpenAI's request bodies, with vLLM's extensions, into neutral requests. Their spellings end here."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

from headrace.messages import Sampling, encode
from headrace.protocols.openai import bodies
from headrace.protocols.openai.bodies import (
    AnyBody,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    RerankBody,
    SpeechBody,
    TranscriptionBody,
)
from headrace.protocols.openai.turns import message_of, tool_choice_of, tool_of
from headrace.protocols.parsing import (
    check_structure,
    checked_metadata,
    fields_of,
    name_and_digest,
    refuse_fields,
    typed,
)
from headrace.requests import request as neutral
from headrace.requests.chat_template import continue_last_message
from headrace.requests.errors import ApiError, invalid, shown, unsupported
from headrace.requests.request import AnyRequest, Json, Shape

_KIND_BY_FIELD: dict[str, type[AnyBody]] = {
    "messages": ChatBody,
    "file": TranscriptionBody,  # before "prompt", which a transcription may have too
    "prompt": CompletionBody,
    "documents": RerankBody,
    "input": SpeechBody,
}
_ONLY_FOR_EMBEDDINGS = {*EmbeddingBody.__struct_fields__} - {*SpeechBody.__struct_fields__}
_ID_PREFIXES: dict[type[AnyBody], str] = {ChatBody: "chatcmpl-", EmbeddingBody: "embd-", RerankBody: "rerank-"}
# OpenAI's names for the neutral request's fields, where they differ.
_PARAMS = {"prompts": "prompt", "template_variables": "chat_template_kwargs", "recording": "file", "text": "input"}
_PARAMS |= {"continues": "continue_final_message"}
_CHAT_PARAMS = _PARAMS | {"speech": "modalities", "voice": "audio.voice"}
# How the names of OpenAI's own models begin, and those of Cohere's and Jina's rerankers.
_EMBEDDING_MODELS = "text-embedding-"
_HOSTED_MODELS = ("whisper-1", "tts-1", "gpt-", _EMBEDDING_MODELS, "rerank-", "jina-reranker-")
_VOICES = (
    *("alloy", "ash", "coral", "echo", "marin", "cedar", "nova"),
    *("onyx", "sage", "ballad", "shimmer", "fable", "verse"),
)
_MODEL_MAY_SET = ("top_p", "top_k", "min_p", "repetition_penalty")
_FORM_NUMBERS = {"temperature": float, "deadline_seconds": float, "seed": int}


def parse(
    data: bytes, kind: type[AnyBody] | None = None, idempotency_key: str | None = None, embedders: Collection[str] = ()
) -> AnyRequest:
    """Read a JSON body. With no `kind`, its fields decide which it is, and whether its model is among `embedders`."""
    fields = fields_of(data)
    return _request(fields, kind or _kind_of(fields, embedders), idempotency_key, len(data))


def _kind_of(fields: Json, embedders: Collection[str]) -> type[AnyBody]:
    kind = next((it for field, it in _KIND_BY_FIELD.items() if field in fields), CompletionBody)
    if kind is SpeechBody and "task" in fields:
        return CompletionBody
    if kind is SpeechBody:  # OpenAI calls both the text to speak and the text to embed `input`
        model = str(fields.get("model") or "auto")
        by_model = model in embedders or model.startswith(_EMBEDDING_MODELS)
        if by_model or isinstance(fields["input"], list) or not _ONLY_FOR_EMBEDDINGS.isdisjoint(fields):
            return EmbeddingBody
    return kind


def parse_form(form: Mapping[str, str], file: bytes, idempotency_key: str | None) -> AnyRequest:
    """Read a transcription's multipart form, as the JSON body that has the file's hash in the file's place."""
    fields = {name.removesuffix("[]"): _form_value(name, text) for name, text in form.items() if text}
    fields["file"] = hashlib.sha256(file).hexdigest()
    return _request(fields, TranscriptionBody, idempotency_key, len(file), file)


def _form_value(name: str, text: str) -> object:
    if name == "stream":
        return text.lower() not in ("false", "0")
    if name == "metadata":
        try:
            return fields_of(b'{"metadata":%b}' % text.encode()).get(name)
        except ApiError:
            raise invalid(name, f"metadata is {shown(text)}, but must be a JSON object") from None
    if name.endswith("[]") or name == "timestamp_granularities":
        return text.split(",")
    try:
        return _FORM_NUMBERS.get(name, str)(text)
    except ValueError:
        raise invalid(name, f"{name} is {shown(text)}, which is not a number") from None


def _request(fields: Json, kind: type[AnyBody], key: str | None, size: int, file: bytes | None = None) -> AnyRequest:
    refuse_fields(fields, bodies.REFUSED[kind])
    body: AnyBody = typed(fields, kind)
    request: AnyRequest
    match body:
        case ChatBody():
            request = _chat(body)
        case CompletionBody():
            request = _completion(body)
        case TranscriptionBody():
            request = _transcription(body, file)
        case SpeechBody():
            request = _speech(body)
        case EmbeddingBody():
            request = _embedding(body)
        case RerankBody():
            request = _rerank(body)
    identify(request, body, fields, key, size, _ID_PREFIXES.get(kind, "cmpl-"))
    return request


def identify(request: AnyRequest, body: bodies.BaseBody, fields: Json, key: str | None, size: int, prefix: str) -> None:
    """Set what every kind of request has: its name or how its id begins, its model, its priority and its webhook."""
    request.name, request.digest = name_and_digest(fields, body.request_id, key)
    request.size, request.id_prefix = size, prefix
    request.shape.metadata = checked_metadata(body.metadata)
    request.shape.webhook_url, request.webhook_secret = body.webhook_url, body.webhook_secret
    request.model, request.model_is_alias = body.model, (body.model or "").startswith(_HOSTED_MODELS)
    request.seed, request.priority, request.deadline_seconds = (
        body.seed,
        body.priority or "normal",
        body.deadline_seconds,
    )


def _listed(given: str | list[Any], param: str) -> list[Any]:
    """Read one or more prompts, as a list of all texts or all lists of token ids."""
    prompts = [given] if isinstance(given, str) else given
    kinds = set(map(type, prompts))
    if len(kinds) > 1:
        raise invalid(param, f"{param} mixes kinds; send strings, token ids, or lists of token ids")
    return [prompts] if kinds == {int} else prompts


def _completion(body: CompletionBody) -> neutral.CompletionRequest:
    if body.prompt is None and (body.input is None or body.task is None):
        needed = "the field prompt" if body.task is None else "the field prompt or input"
        raise invalid("prompt", f"the body needs {needed}", "missing_required_parameter")
    if body.prompt is not None and body.input is not None and body.task is not None:
        raise invalid("input", "the body has both prompt and input; send one")
    is_input = body.prompt is None
    prompts = [encode(body.input).decode()] if body.prompt is None else _listed(body.prompt, "prompt")
    params = _PARAMS | {"prompts": "input"} if is_input else _PARAMS
    if body.best_of not in (None, 1, body.n or 1):
        raise unsupported("best_of", "unless it equals n; ask for n choices with logprobs, and pick among them")
    options = {"samples": body.samples, "method": body.method, "refine": body.refine, "draft": body.stream_draft}
    return neutral.CompletionRequest(
        **text_fields(body, params, body.logprobs, prompt_logprobs=bool(body.echo) and body.logprobs is not None),
        prompts=prompts,
        is_input=is_input,
        echo=bool(body.echo),
        add_special_tokens=body.add_special_tokens is not False,
        task_options={name: value for name, value in options.items() if value is not None},
    )


def _chat(body: ChatBody) -> neutral.ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs: true")
    if body.add_generation_prompt is False and not body.continue_final_message:
        raise unsupported("add_generation_prompt", "as false without continue_final_message")
    speech = None
    if "audio" in (body.modalities or ()):
        audio = body.audio or bodies.Spoken()
        speech = neutral.Speech(
            "pcm" if audio.format == "pcm16" else audio.format or "wav", _voice(audio.voice), _VOICES
        )
    elif body.audio:
        raise invalid("audio", 'audio needs "modalities": ["text", "audio"]')
    return conversation_of(
        body,
        **text_fields(body, _CHAT_PARAMS, (body.top_logprobs or 0) if body.logprobs else None),
        tool_choice=tool_choice_of(body),
        reasoning_effort=body.reasoning_effort,
        speech=speech,
        confidence=bool(body.confidence),
    )


def conversation_of(
    body: ChatBody | bodies.TokenizeBody, params: Mapping[str, str] = _PARAMS, **fields: Any
) -> neutral.ChatRequest:
    """A request with the body's messages, tools and template variables, and any other `fields`."""
    if body.continue_final_message and body.add_generation_prompt:
        raise invalid("add_generation_prompt", "add_generation_prompt and continue_final_message cannot both be true")
    arguments = [call.function.arguments for message in body.messages or () for call in message.tool_calls or ()]
    check_structure([it.encode() for it in arguments if isinstance(it, str)], "the text of the tool calls' arguments")
    request = neutral.ChatRequest(
        messages=[message_of(message, f"messages[{number}]") for number, message in enumerate(body.messages or ())],
        tools=[tool_of(tool, f"tools[{number}]") for number, tool in enumerate(body.tools or ())],
        template_variables=body.chat_template_kwargs or {},
        params=params,
        **fields,
    )
    if body.continue_final_message:
        continue_last_message(request)
    return request


def text_fields(body: bodies.Body, params: dict[str, str], logprobs: int | None, prompt_logprobs: bool = False) -> Json:
    """The fields of a TextRequest, which completions, chats and responses spell alike."""
    stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
    sampling = Sampling(
        max_tokens=0,
        n=body.n or 1,
        top_p=body.top_p or 1.0,
        top_k=1 if body.top_p == 0 else max(body.top_k or 0, 0),  # a top_p of 0 leaves only the likeliest token
        min_p=body.min_p or 0.0,
        presence_penalty=body.presence_penalty or 0.0,
        frequency_penalty=body.frequency_penalty or 0.0,
        repetition_penalty=body.repetition_penalty or 1.0,
        stop=tuple(dict.fromkeys(filter(None, stop))),
        ignore_eos=bool(body.ignore_eos),
        min_tokens=body.min_tokens or 0,
        stop_token_ids=tuple(body.stop_token_ids or ()),
        include_stop_str_in_output=bool(body.include_stop_str_in_output),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
    )
    length_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    usage = bool(body.stream_options and body.stream_options.include_usage)
    return {
        "task": body.task,
        "stream": bool(body.stream),
        "shape": Shape(chat=isinstance(body, ChatBody), model=body.model or "auto", usage=usage),
        "params": params | {"max_tokens": length_field},
        "sampling": sampling,
        "given": frozenset(it for it in _MODEL_MAY_SET if getattr(body, it) is not None)
        | ({"top_k"} if body.top_p == 0 else set()),
        "max_tokens": getattr(body, length_field),
        "temperature": body.temperature,
        "logit_bias": body.logit_bias or {},
        "format": _output_format(body),
        "speculate": body.speculate,
    }


def _output_format(body: bodies.Body) -> neutral.OutputFormat | None:
    """The constraint on the reply, under whichever of its fields it came."""
    found = [asked] if (asked := _response_format(body.response_format)) else []
    if body.json_schema is not None:
        found.append(neutral.OutputFormat("json_schema", schema=body.json_schema))
    if body.regex is not None:
        found.append(neutral.OutputFormat("regex", regex=body.regex))
    guided = bodies.StructuredOutputs(body.guided_json, body.guided_regex, body.guided_choice)
    for prefix, given in (("structured_outputs.", body.structured_outputs), ("guided_", guided)):
        if given and given.json is not None:
            found.append(neutral.OutputFormat(f"{prefix}json", schema=given.json))
        if given and given.regex is not None:
            found.append(neutral.OutputFormat(f"{prefix}regex", regex=given.regex))
        if given and given.choice is not None:
            found.append(neutral.OutputFormat(f"{prefix}choice", choices=given.choice))
    if len(found) > 1:
        raise invalid(found[1].param, f"{found[0].param} and {found[1].param} both constrain the reply; send one")
    return found[0] if found else None


def _response_format(asked: bodies.ResponseFormat | None) -> neutral.OutputFormat | None:
    """Read a `response_format`. Clients put its schema in `json_schema` or beside `type`, under either type of JSON."""
    if asked is None:
        return None
    param, named = "response_format", asked.json_schema or bodies.NamedSchema()
    schemas = [it.schema for it in (named, asked) if it.schema is not None]
    if schemas and asked.type == "text":
        raise invalid(param, f"{param} has a schema, so its type must be json_schema and not text")
    if not schemas and asked.type == "json_schema":
        raise invalid(param, f"{param} of type json_schema needs json_schema.schema")
    if schemas and schemas[0] != schemas[-1]:
        raise invalid(param, f"{param}.schema and {param}.json_schema.schema differ; send one")
    schema = schemas[0] if schemas else {"type": "object"}
    return None if asked.type == "text" else neutral.OutputFormat(param, schema, strict=named.strict or asked.strict)


def _transcription(body: TranscriptionBody, file: bytes | None) -> neutral.TranscriptionRequest:
    if "word" in (body.timestamp_granularities or ()):
        raise unsupported("timestamp_granularities", "with word; ask for segment")
    return neutral.TranscriptionRequest(
        recording=body.file if file is None else file,
        language=body.language,
        prompt=body.prompt or "",
        temperature=body.temperature or 0.0,
        shape=Shape(chat=False, model="auto", reply=body.response_format or "json"),
        params=_PARAMS,
    )


def _speech(body: SpeechBody) -> neutral.SpeechRequest:
    speech = neutral.Speech(body.response_format or "mp3", _voice(body.voice), _VOICES, body.speed or 1.0)
    shape = Shape(chat=False, model="auto", reply="speech")
    return neutral.SpeechRequest(text=body.input, speech=speech, shape=shape, params=_PARAMS)


def _embedding(body: EmbeddingBody) -> neutral.EmbeddingRequest:
    inputs = _listed(body.input, "input")
    texts, tokens = (inputs, []) if isinstance(inputs[0], str) else ([], inputs)
    return neutral.EmbeddingRequest(
        **_pooling_fields(body, "input"),
        texts=texts,
        tokens=tokens,
        add_special_tokens=body.add_special_tokens,
        dimensions=body.dimensions,
        shape=Shape(chat=False, model="auto", reply=body.encoding_format or "float"),
    )


def _rerank(body: RerankBody) -> neutral.RerankRequest:
    texts = [it if isinstance(it, str) else it.text for it in body.documents]
    returned = texts if body.return_documents else []
    request = neutral.RerankRequest(
        **_pooling_fields(body, "documents"),
        query=body.query,
        texts=texts,
        document_tokens=body.max_tokens_per_doc,
        shape=Shape(chat=False, model="auto", reply="rerank", top_n=body.top_n or None, documents=returned),
    )
    if body.max_tokens_per_doc and not request.truncate:  # Cohere's way to ask for it
        request.truncate, request.params = True, {**request.params, "truncate": "max_tokens_per_doc"}
    return request


def _pooling_fields(body: bodies.PoolingBody, texts: str) -> Json:
    length = body.truncate_prompt_tokens
    return {
        "prompt_name": body.prompt_name,
        "truncate": bool(body.truncate) or length is not None,
        "max_length": None if length == -1 else length,
        "params": {"texts": texts, "truncate": "truncate" if length is None else "truncate_prompt_tokens"},
    }


def _voice(voice: str | bodies.VoiceId | None) -> str | None:
    return voice.id if isinstance(voice, bodies.VoiceId) else voice or None
