"""Puts OpenAI's messages through a model's chat template."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from headrace.protocols.openai.bodies import Json, Message, Tool, ToolCall
from headrace.protocols.openai.parsing import too_deep
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.media import Insert, Inserts
from headrace.requests.shape import Thinking
from headrace.requests.tools import described, in_plain_turns, template_has_tools
from headrace.tokenizer import THINK, THINK_END, TemplateError, Tokenizer

_RESERVED = ("messages", "tools", "self", "add_generation_prompt")
# Until the template gets them, a turn's parts are one text, with these between the parts and before a medium's kind.
_BREAK, _MEDIUM = secrets.token_hex(16), secrets.token_hex(16)
_PARTS = {"image": {"type": "image"}, "audio": {"type": "audio", "audio": ""}}  # some templates look for that key


@dataclass(frozen=True)
class Rendered:
    text: str
    thinking: Thinking


def render(
    tokenizer: Tokenizer,
    messages: list[Message],
    tools: list[Tool] | None = None,
    variables: Json | None = None,
    effort: str | None = None,
    inserts: Inserts | None = None,
    *,
    open_reply: bool = True,
) -> Rendered:
    inserts = inserts or {}
    template = tokenizer.vocabulary.chat_template or ""
    variables = _effort(template, effort) | (variables or {})
    for name in _RESERVED:
        if name in variables:
            raise invalid("chat_template_kwargs", f"chat_template_kwargs cannot set {name}")
    variables["add_generation_prompt"] = open_reply
    turns = [_turn(message, f"messages[{number}]", inserts) for number, message in enumerate(messages)]
    shown_tools = [described(tool) for tool in tools or ()]
    plain = bool(tools or any(message.tool_calls or message.role == "tool" for message in messages))
    if plain and template_has_tools(tokenizer):
        variables["tools"], plain = shown_tools or None, False
    elif plain:
        turns = in_plain_turns(turns, shown_tools)
    try:
        try:
            text = tokenizer.render([*map(_in_parts, turns)], **variables)
        except TemplateError:
            if not (plain and len(turns) > 1 and turns[0]["role"] == "system"):
                raise
            # Some templates have no system turn either.
            first = turns[1] | {"content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}
            text = tokenizer.render([*map(_in_parts, [first, *turns[2:]])], **variables)
    except (ValueError, LookupError, ArithmeticError, AttributeError) as error:  # a template is a program
        raise invalid("messages", str(error)[:500]) from None

    text = _expanded(text, [insert for part in inserts.values() for insert in part])
    ending = text[-64:].rstrip()
    if THINK_END not in template or ending.endswith(THINK_END):
        return Rendered(text, "never")
    return Rendered(text, "begun" if ending.endswith(THINK) else "possible")


def _effort(template: str, effort: str | None) -> Json:
    if effort is None or (effort == "none" and THINK_END not in template):
        return {}
    if "enable_thinking" not in template and "reasoning_effort" not in template:
        raise unsupported("reasoning_effort", "by this model, whose chat template has no setting for it")
    return {"enable_thinking": effort != "none", "reasoning_effort": effort}


def _turn(message: Message, param: str, inserts: Inserts) -> Json:
    if message.content is None and message.role != "assistant":
        raise invalid(f"{param}.content", f"{param} needs content")
    role = "system" if message.role == "developer" else message.role
    turn: Json = {"role": role, "content": _text(message, param, inserts)}
    for name in ("name", "reasoning_content", "tool_call_id"):
        if value := getattr(message, name):
            turn[name] = value
    if message.tool_calls:
        turn["tool_calls"] = [_call(call) for call in message.tool_calls]
    return turn


def _text(message: Message, param: str, inserts: Inserts) -> str:
    if not isinstance(message.content, list):
        if message.audio and not (message.content or message.audio.transcript):
            raise invalid(f"{param}.audio", f"{param} needs content: a spoken answer is not kept under its id")
        return message.content or (message.audio and message.audio.transcript) or message.refusal or ""
    texts, mixed = [], False
    for number, part in enumerate(message.content):
        if media := inserts.get(f"{param}.content[{number}]"):
            texts += [_MEDIUM + insert.media.kind for insert in media]
            mixed = True
            continue
        if part.type not in ("text", "refusal"):
            raise unsupported(f"{param}.content[{number}]", f"with type {shown(part.type)} here")
        text = part.text if part.type == "text" else part.refusal
        if text is None:
            raise invalid(f"{param}.content[{number}]", f"{param}.content[{number}] needs the field {part.type}")
        texts.append(text)
    return _BREAK.join(["", *texts, ""]) if mixed else "\n".join(texts)


def _in_parts(turn: Json) -> Json:
    if _BREAK not in turn["content"]:
        return turn
    parts = [
        _PARTS[text.removeprefix(_MEDIUM)] if text.startswith(_MEDIUM) else {"type": "text", "text": text}
        for text in turn["content"].split(_BREAK)
        if text
    ]
    return turn | {"content": parts}


def _expanded(text: str, inserts: Sequence[Insert]) -> str:
    """With each placeholder that the template wrote replaced by its file's tokens."""
    if not inserts:
        return text
    placeholders = [insert.placeholder for insert in inserts]
    pieces = re.split(f"({'|'.join(map(re.escape, set(placeholders)))})", text)
    if (found := len(pieces) // 2) > len(inserts):
        raise invalid("messages", f"the text has {pieces[1]}, which this model keeps for media; remove it")
    if pieces[1::2] != placeholders:
        message = f"the model's chat template shows {found} of the {len(inserts)} media; put them in user messages"
        raise invalid("messages", message)
    pieces[1::2] = [insert.text for insert in inserts]
    return "".join(pieces)


def _call(call: ToolCall) -> Json:
    """Templates take arguments as an object. Those that are none, as when a call was cut short, stay text."""
    arguments = call.function.arguments or "{}"
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError, RecursionError):
            decoded = msgspec.json.decode(arguments, type=dict)
            arguments = arguments if too_deep(decoded) else decoded
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
