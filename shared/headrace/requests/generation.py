"""Prepares the jobs of the chat and completion tasks: renders each prompt, tokenizes it, and fixes its grammar."""

import re
from typing import Any

from msgspec.structs import replace

from headrace.families import DEFAULT_CALL, DEFAULT_THOUGHT, thought_in
from headrace.markers import unescape
from headrace.messages import DELEGATED
from headrace.registry import ChatOptions
from headrace.requests import remote
from headrace.requests.builder import JobBuilder
from headrace.requests.chat_template import render
from headrace.requests.constraints.grammar import calling_of, grammar_of, texts_of
from headrace.requests.constraints.labels import prepare_confidence, spell_labels
from headrace.requests.errors import unsupported
from headrace.requests.media import with_spans
from headrace.requests.models import by_engine, need_tokenizer
from headrace.requests.prompts import Prompt
from headrace.requests.request import (
    ChatRequest,
    CompletionRequest,
    Echo,
    Forms,
    Message,
)

_COMPLETION_TOKENS = 16  # the default length of a plain completion, as in OpenAI's API


def prepare_chat(builder: JobBuilder[ChatRequest | CompletionRequest], prompt: Prompt) -> None:
    """Add one job for all the choices, with the conversation put through the model's chat template."""
    request, card, tokenizer = builder.request, builder.card, builder.tokenizer
    chat = request if isinstance(request, ChatRequest) else ChatRequest(messages=[Message("user", [prompt.text])])
    if chat.confidence:
        prepare_confidence(chat, card)
    if remote.goes_as_messages(chat, card, tokenizer):
        return _add_messages(builder, prompt, chat)
    if isinstance(request, CompletionRequest):
        # A plain completion has no place for reasoning, and without its special tokens nobody could tell it apart.
        if tokenizer.has_special_thought:
            chat.reasoning_effort = "none"
        return _add_verbatim(builder, prompt._replace(text=render(tokenizer, chat).text), None, chat=True)
    for name in ("template_variables", "reasoning_effort", "continues"):
        if getattr(request, name) not in (None, {}, "none", False):
            need_tokenizer(card, request.param(name))
    calling, attachments = calling_of(request, tokenizer), builder.attachments
    text, thinking = render(tokenizer, request, attachments)
    request.shape.thinking = thinking
    request.shape.calls = "never" if not calling else "instead" if request.format else "anywhere"
    keep_special = bool(calling) or thinking != "never"
    request.shape.forms = Forms(
        thought=thought_in(tokenizer.vocabulary.chat_template or "") or DEFAULT_THOUGHT,
        call=calling.form if calling else DEFAULT_CALL,
        hidden=tokenizer.reply_markers if keep_special and not request.format else (),
        texts=texts_of(calling) if calling else {},
    )

    builder.refuse_vast(prompt, text, chat=True)
    gaps = list(attachments.gaps.values())
    tokens = tokenizer.encode_chat(re.sub("|".join(gaps), "", text) if gaps else text)
    sampling = replace(builder.sampling, max_tokens=builder.max_tokens(prompt, tokens), keep_special=keep_special)
    media = with_spans(attachments.all_inserts(), tokens, request.param("messages"))
    plain, longest = unescape(text) if gaps else "", builder.settings.max_prompt_tokens or card.context
    options = ChatOptions(gaps, longest, None if text == plain else text) if gaps else ChatOptions()
    if request.confidence:
        labels = spell_labels(request, tokenizer, text, room=card.context - len(tokens))
        sampling, options.labels = replace(sampling, forced=tuple(labels), grammar=DELEGATED), [*labels.values()]
        request.shape.thinking, request.shape.forms = "never", Forms()  # a label is never read for markers
    else:
        sampling = replace(sampling, grammar=grammar_of(request, tokenizer, calling, thinking))
    builder.add(prompt.task, plain, tokens, sampling, options, media, choices=sampling.n)


def _add_messages(builder: JobBuilder[Any], prompt: Prompt, chat: ChatRequest) -> None:
    """Add a chat's job for a remote server, which applies its own template and finds the tool calls itself."""
    request, card, tokenizer = builder.request, builder.card, builder.tokenizer
    if isinstance(request, CompletionRequest) and (request.echo or request.sampling.logprobs is not None):
        raise unsupported(request.param("echo" if request.echo else "logprobs"), f"{by_engine(card)} for the task chat")
    calling = calling_of(chat, tokenizer)
    conversation = remote.conversation_of(chat, calling, card, tokenizer)
    grammar = grammar_of(request, tokenizer, calling)
    if chat is request:
        request.shape.thinking, request.shape.calls = "possible", "anywhere" if calling else "never"
    builder.refuse_vast(prompt, text := remote.text_of(conversation), chat=False)
    tokens = tokenizer.encode(text, add_special=False)
    sampling = replace(
        builder.sampling,
        max_tokens=builder.max_tokens(prompt, tokens),
        grammar=grammar if request.format else DELEGATED,
        conversation=conversation,
        keep_special=chat is request,
    )
    builder.add(prompt.task, "", tokens, sampling, choices=sampling.n)


def prepare_completion(builder: JobBuilder[CompletionRequest], prompt: Prompt) -> None:
    """Add one job for all the choices, with the prompt as the client wrote it."""
    _add_verbatim(builder, prompt, _COMPLETION_TOKENS, chat=False)


def _add_verbatim(builder: JobBuilder[Any], prompt: Prompt, default_length: int | None, chat: bool) -> None:
    """Add a job whose prompt is tokenized as it stands. With `chat`, it has been through the chat template."""
    request: CompletionRequest = builder.request
    if not request.add_special_tokens:
        need_tokenizer(builder.card, request.param("add_special_tokens"))
    if prompt.tokens:
        need_tokenizer(builder.card, request.param("prompts"), "as token ids ")
    builder.refuse_vast(prompt, prompt.text, chat)
    if chat:
        tokens = builder.tokenizer.encode_chat(prompt.text)
    else:
        tokens = prompt.tokens or builder.tokenizer.encode(prompt.text, add_special=request.add_special_tokens)
    sampling = replace(builder.sampling, max_tokens=builder.max_tokens(prompt, tokens, default_length))
    if request.echo:
        text = unescape(prompt.text) if chat else prompt.text or builder.tokenizer.decode(tokens, keep_special=True)
        request.shape.echoes.append(Echo(text, tokens[0]))
        builder.charge(len(text))
    builder.add(prompt.task, "", tokens, sampling, choices=sampling.n)
