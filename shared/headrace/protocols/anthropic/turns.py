"""Turns Anthropic's system prompt and messages, with their content blocks, into neutral messages."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from headrace.protocols.anthropic.bodies import BlockSource, ContentBlock, CountTokensBody
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.request import MediaPart, Message, ToolCall

Blocks = list[tuple[str, ContentBlock]]  # each with its place in the body

# Claude Code begins its system prompt with a line that differs in every request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def messages_of(body: CountTokensBody) -> list[Message]:
    """Turn the body's system prompt and messages into neutral ones.

    Consecutive messages of one role are one turn, as at Anthropic. A system message stays where it is.
    """
    given = [("system", "system", body.system)] if body.system else []
    given += [(it.role, f"messages[{number}].content", it.content) for number, it in enumerate(body.messages)]
    messages: list[Message] = []
    calls: set[str] = set()
    for role, turn in groupby(given, lambda it: it[0]):
        blocks = [block for _, param, content in turn for block in _blocks(content, param)]
        if role == "assistant":
            messages.append(_assistant(blocks))
            calls.update(call.id for call in messages[-1].tool_calls)
        elif role == "user":
            messages += _user(blocks, calls)
        elif parts := [*filter(None, map(_without_billing, _parts(blocks)))]:
            messages.append(Message("system", parts))
    if not messages:
        raise invalid("messages", "messages has no content; send a user message")
    return messages


def _assistant(blocks: Blocks) -> Message:
    message, thoughts = Message("assistant", []), []
    for param, block in blocks:
        if block.type == "thinking":
            thoughts.append(_needed(block, "thinking", param))
        elif block.type == "tool_use":
            message.tool_calls.append(ToolCall(*(_needed(block, it, param) for it in ("id", "name", "input"))))
        elif block.type != "redacted_thinking":  # only Anthropic can read that
            message.parts += _parts([(param, block)])
    message.reasoning = "\n".join(thoughts) or None
    return message


def _user(blocks: Blocks, calls: set[str]) -> list[Message]:
    """A message for each tool result, and then one for the rest. Templates show pictures only in that one."""
    results, rest = [], Message("user", [])
    for param, block in blocks:
        if block.type != "tool_result":
            rest.parts += _parts([(param, block)])
            continue
        if (id := _needed(block, "tool_use_id", param)) not in calls:
            raise invalid(f"{param}.tool_use_id", f"{param} answers {shown(id)}, but no tool_use before it has that id")
        parts = [*_parts(_blocks(block.content or "", f"{param}.content"))]
        text = "\n".join(it for it in parts if isinstance(it, str))
        results.append(Message("tool", [f"Error: {text}" if block.is_error else text], tool_call_id=id))
        rest.parts += [it for it in parts if isinstance(it, MediaPart)]
    return [*results, rest] if rest.parts or not results else results


def _parts(blocks: Blocks) -> Iterator[str | MediaPart]:
    for param, block in blocks:
        if block.type == "text":
            yield _needed(block, "text", param)
        elif block.type == "image":
            yield MediaPart("image", _image_url(_source(block, param), f"{param}.source"), param, "image")
        elif block.type == "document":
            yield from filter(None, (block.title, block.context))
            yield from _document(_source(block, param), f"{param}.source")
        elif block.type == "search_result":
            yield from (it for it in (block.title, block.source) if isinstance(it, str))
            yield from _parts(_blocks(_needed(block, "content", param), f"{param}.content"))
        else:
            raise unsupported(param, f"with type {shown(block.type)} here")


def _image_url(source: BlockSource, param: str) -> str:
    if source.type == "base64":
        return f"data:image/*;base64,{_needed(source, 'data', param)}"  # the decoder detects the format
    if source.type == "url":
        return str(_needed(source, "url", param))
    raise unsupported(param, f"with type {shown(source.type)}; send base64 or url")


def _document(source: BlockSource, param: str) -> Iterator[str | MediaPart]:
    if source.type not in ("text", "content"):
        raise unsupported(param, f"with type {shown(source.type)}; send the document's text, or its pages as images")
    field = "data" if source.type == "text" else "content"
    return _parts(_blocks(_needed(source, field, param), f"{param}.{field}"))


def _blocks(content: str | list[ContentBlock], param: str) -> Blocks:
    if isinstance(content, str):
        return [(param, ContentBlock("text", content))]
    return [(f"{param}[{number}]", block) for number, block in enumerate(content)]


def _source(block: ContentBlock, param: str) -> BlockSource:
    if not isinstance(block.source, BlockSource):
        raise invalid(f"{param}.source", f"{param} needs the field source, as an object with a type")
    return block.source


def _needed(holder: ContentBlock | BlockSource, field: str, param: str) -> Any:
    if (value := getattr(holder, field)) is None:
        raise invalid(f"{param}.{field}", f"{param} needs the field {field}", "missing_required_parameter")
    return value


def _without_billing(part: str | MediaPart) -> str | MediaPart:
    return _BILLING_LINE.sub("", part) if isinstance(part, str) else part
