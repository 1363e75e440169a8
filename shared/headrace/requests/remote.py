"""Puts a request's messages, tools and output format into the forms that a remote engine's server takes."""

import json
import re

from msgspec.structs import replace

from headrace.messages import DELEGATED, Card, Sampling
from headrace.requests.constraints.gbnf import gbnf_of_choices, gbnf_of_regex
from headrace.requests.constraints.grammar import Calling
from headrace.requests.constraints.schemas import enforced_schema
from headrace.requests.errors import unsupported
from headrace.requests.models import by_engine
from headrace.requests.request import ChatRequest, Json, Message, OutputFormat
from headrace.tokenizer import Tokenizer

_METACHARACTER = re.compile(r"[\\.^$*+?()\[\]{}|]")  # re.escape escapes more, which not every engine takes


def goes_as_messages(request: ChatRequest, card: Card, tokenizer: Tokenizer) -> bool:
    """Whether the server is to apply its own chat template, because the request needs more than the card's can give."""
    if "conversation" not in card.takes:
        return False
    if tokenizer.vocabulary.chat_template is None or (request.tools and request.tool_choice.names != []):
        return True
    drops_markers = tokenizer.has_special_thought and "keep_special" not in card.takes  # in a completion's text
    if drops_markers and request.reasoning_effort != "none":
        return True
    has_calls = any(message.tool_calls or message.role == "tool" for message in request.messages)
    return card.stand_in and bool(has_calls or request.continues or _variables(request, card, tokenizer))


def conversation_of(request: ChatRequest, calling: Calling | None, card: Card, tokenizer: Tokenizer) -> Json:
    """Return the fields of OpenAI's chat request that the server makes its prompt from."""
    if calling and "tools" not in card.takes:
        raise unsupported(request.param("tools"), f"{by_engine(card)}, whose server does not show them to the model")
    if calling and request.format:
        raise unsupported(request.param("tools"), f"{by_engine(card)} together with {request.format.param}")
    if request.sampling.logprobs is not None:
        raise unsupported(request.param("logprobs"), f"{by_engine(card)} in a chat that goes to it as messages")
    variables = _variables(request, card, tokenizer)
    if variables and "template_variables" not in card.takes:
        name = "template_variables" if request.template_variables else "reasoning_effort"
        raise unsupported(request.param(name), by_engine(card))

    fields = _given(messages=[*map(_message, request.messages)], chat_template_kwargs=variables or None)
    if request.continues:
        if "template_variables" not in card.takes:  # the servers that take those are the ones that can go on
            raise unsupported(request.param("continues"), by_engine(card))
        fields["continue_final_message"] = True
    if calling:
        functions = [
            _given(name=tool.name, description=tool.description, parameters=tool.parameters, strict=tool.strict)
            for tool in calling.tools
        ]
        fields["tools"] = [{"type": "function", "function": function} for function in functions]
        fields |= {"tool_choice": "required" if calling.required else "auto", "parallel_tool_calls": calling.parallel}
    return fields


def text_of(conversation: Json) -> str:
    """Return text that is sure to be in the server's prompt, by which to count that prompt before it is made."""
    calls = [call for message in conversation["messages"] for call in message.get("tool_calls", ())]
    functions = [json.dumps(it["function"], ensure_ascii=False) for it in (*conversation.get("tools", ()), *calls)]
    return "".join(f"{text}\n" for text in (*(message["content"] for message in conversation["messages"]), *functions))


def with_format(sampling: Sampling, format: OutputFormat, card: Card) -> Sampling:
    """Replace the grammar with the format in a form that the card takes."""
    sampling = replace(sampling, grammar=DELEGATED)
    if format.schema is not None:
        if card.takes_schemas:
            grammar = DELEGATED if sampling.conversation else None
            return replace(sampling, grammar=grammar, json_schema=enforced_schema(format))
    elif format.choices and "choices" in card.takes:
        return replace(sampling, choices=tuple(format.choices))
    elif "regex" in card.takes:
        either = "|".join(_METACHARACTER.sub(r"\\\g<0>", choice) for choice in format.choices or ())
        return replace(sampling, regex=format.regex or f"({either})")
    elif "gbnf" in card.takes:
        try:
            gbnf = gbnf_of_choices(format.choices) if format.choices else gbnf_of_regex(format.regex or "")
        except ValueError as error:
            raise unsupported(format.param, f"{by_engine(card)} with {error}") from None
        return replace(sampling, gbnf=gbnf)
    raise unsupported(format.param, by_engine(card))


def _variables(request: ChatRequest, card: Card, tokenizer: Tokenizer) -> Json:
    """The variables for the server's template. An effort of `none` is only a wish, so it is dropped if not taken."""
    effort = request.reasoning_effort
    if not effort or (effort == "none" and "template_variables" not in card.takes):
        return request.template_variables
    return tokenizer.thinking_variables(effort) | request.template_variables


def _message(message: Message) -> Json:
    texts = []
    for part in message.parts:
        if not isinstance(part, str):
            raise unsupported(part.param, "in a chat that a remote server is sent as messages")
        texts.append(part)
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _as_text(call.arguments)}}
        for call in message.tool_calls
    ]
    extras = _given(name=message.name, reasoning_content=message.reasoning, tool_call_id=message.tool_call_id)
    return _given(role=message.role, content="\n".join(texts), tool_calls=calls or None) | extras


def _as_text(arguments: Json | str) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
