"""Puts a conversation through a model's chat template, with a fallback for templates that cannot show tools."""

import re
import secrets
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from headrace.families import ThoughtForm
from headrace.markers import BREAK
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.media import Attachments, Insert
from headrace.requests.request import ChatRequest, Json, Message, Thinking, Tool
from headrace.requests.tool_turns import as_text, in_own_form, tool_use_of
from headrace.tokenizer import THINK, THINK_END, TemplateError, Tokenizer

_RESERVED_VARIABLES = ("messages", "tools", "self", "add_generation_prompt")
# A turn with media stays one string until the template gets it, so that turns can be merged as text. In that string,
# one random mark separates the parts, and the other precedes a file's kind. No client can write either.
_BREAK, _MEDIUM = secrets.token_hex(16), secrets.token_hex(16)
_CUT = secrets.token_hex(16)  # follows the text that a reply goes on from, and the prompt ends where it lands
_MEDIA_PARTS = {"image": {"type": "image"}, "audio": {"type": "audio", "audio": ""}}  # some templates test for "audio"
THINKING_SWITCHES = {"enable_thinking", "thinking", "reasoning_effort"}
_SPLITS_THOUGHT = re.compile(rf"split\(\s*['\"]{THINK_END}")


class Rendered(NamedTuple):
    text: str  # for `Tokenizer.encode_chat`
    thinking: Thinking


def render(
    tokenizer: Tokenizer, request: ChatRequest, attachments: Attachments | None = None, *, open_reply: bool = True
) -> Rendered:
    """The prompt's text, and whether reasoning may follow it. With `open_reply` it ends where the reply begins."""
    variables = _variables(tokenizer, request) | {"add_generation_prompt": open_reply and not request.continues}
    turns = _with_late_system_shown([_turn(message, attachments) for message in request.messages], tokenizer)
    if request.continues:
        turns[-1]["content"] += _CUT
    tools = [] if request.tool_choice.names == [] else [*map(_tool, request.tools)]
    uses_tools = bool(tools) or any(message.tool_calls or message.role == "tool" for message in request.messages)

    def apply(given: list[Any]) -> str:
        turns, tools, variables = given
        if not uses_tools:
            return _apply(tokenizer, turns, variables)
        if use := tool_use_of(tokenizer):
            turns, tools = in_own_form(turns, tools, use)
            return _apply(tokenizer, turns, variables | {"tools": tools or None})
        return _apply_plain(tokenizer, as_text(turns, tools), variables)

    inserts = attachments.all_inserts() if attachments else []
    placeholders = {insert.placeholder for insert in inserts}
    apart = [_with_thought_apart(turn, tokenizer) if turn["role"] == "assistant" else turn for turn in turns]
    escaped = tokenizer.markers.escape([apart, tools, variables], placeholders)
    try:
        if inserts or (attachments and attachments.gaps):  # more is put into this text, which could complete a marker
            text = tokenizer.markers.respell_breaks(apply(escaped))
        else:
            text = tokenizer.render_as_text(apply, [turns, tools, variables], escaped)
    except (ValueError, LookupError, ArithmeticError, AttributeError) as error:  # a template can raise any of these
        raise invalid(request.param("messages"), str(error)[:500]) from None
    if inserts:
        text = _expand_placeholders(text, inserts, request.param("messages"))

    if request.continues:
        if _CUT not in text:
            raise unsupported(request.param("continues"), "by this model, whose chat template leaves that message out")
        return Rendered(text.partition(_CUT)[0], "never")
    if (thought := tokenizer.thought) is None:
        return Rendered(text, "never")
    if open_reply and request.reasoning_effort == "none" and THINKING_SWITCHES.isdisjoint(request.template_variables):
        text = tokenizer.without_thinking(text, only_text=not tools)
    ending = text[-64:].rstrip()
    if ending.endswith(thought.headers or thought.end):
        return Rendered(text, "never")
    return Rendered(text, "begun" if ending.endswith(thought.start) else "possible")


def continue_last_message(request: ChatRequest) -> None:
    """Have the reply go on from the last message. An empty one is dropped, so that the model may still think first."""
    last, param = request.messages[-1], request.param("messages")
    if last.role != "assistant":
        raise invalid(param, f"{request.param('continues')} needs the last of the messages to be the assistant's")
    if last.tool_calls:
        raise invalid(param, "the last message calls tools, so the reply cannot go on from it; send their results")
    request.continues = bool(last.reasoning or any(last.parts)) or len(request.messages) == 1
    if not request.continues:
        request.messages.pop()


def _variables(tokenizer: Tokenizer, request: ChatRequest) -> Json:
    """The client's template variables, over those that set the reasoning effort."""
    variables, effort = request.template_variables, request.reasoning_effort
    if effort not in (None, "none") and not tokenizer.thinking_switches:
        why = "by this model, whose chat template has no setting for it"
        raise unsupported(request.param("reasoning_effort"), why)
    if effort is not None and (effort != "none" or tokenizer.thought):
        variables = tokenizer.thinking_variables(effort) | variables
    for name in _RESERVED_VARIABLES:
        if name in variables:
            param = request.param("template_variables")
            raise invalid(param, f"{param} cannot set {name}")
    return variables


def _turn(message: Message, attachments: Attachments | None) -> Json:
    """A message in the form that Hugging Face's chat templates expect."""
    extras = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ],
    }
    turn = {"role": message.role, "content": _content(message, attachments)}
    return turn | {name: value for name, value in extras.items() if value}


def _with_late_system_shown(turns: list[Json], tokenizer: Tokenizer) -> list[Json]:
    """Make a system turn in mid-conversation a part of the user's, where the template cannot show it in its place."""
    start = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    if all(turn["role"] != "system" for turn in turns[start:]) or _shows_late_system(tokenizer):
        return turns
    merged = turns[: start + 1]
    for before, turn in pairwise(turns[start:]):
        joins = turn["role"] == "system" or (turn["role"] == "user" and before["role"] == "system")
        if joins and merged[-1]["role"] != "assistant":
            merged[-1] = merged[-1] | {"content": f"{merged[-1]['content']}\n\n{turn['content']}"}
        else:
            merged.append(turn | {"role": "user"} if joins else turn)
    return merged


@lru_cache(maxsize=16)
def _shows_late_system(tokenizer: Tokenizer) -> bool:
    """Whether the template keeps a system message that comes after the first turns in its place.

    Some refuse it or drop it. Others move it to the front, which defeats the prefix cache.
    """
    roles = ("user", "assistant", "system", "user")
    try:
        text = tokenizer.render([{"role": role, "content": f"probe-{role}"} for role in roles])
    except (ValueError, LookupError, ArithmeticError, AttributeError):
        return False
    return "probe-system" in text.partition("probe-assistant")[2]


def _with_thought_apart(turn: Json, tokenizer: Tokenizer) -> Json:
    """Split an earlier reply's thought from its content, for a template that would, but cannot once it is escaped."""
    template, content = tokenizer.vocabulary.chat_template or "", turn["content"]
    if THINK_END not in content or _BREAK in content or not _SPLITS_THOUGHT.search(template):
        return turn
    thought, *_, answer = content.split(THINK_END)
    apart = {"reasoning_content": thought.rpartition(THINK)[2].strip("\n"), "content": answer.lstrip("\n")}
    return turn if "reasoning_content" in turn else turn | apart


def _content(message: Message, attachments: Attachments | None) -> str:
    texts, has_media = [], False
    for part in message.parts:
        if isinstance(part, str):
            texts.append(part)
        elif attachments and part.param in attachments.gaps:
            texts.append(attachments.gaps[part.param])
        elif attachments and (inserts := attachments.inserts.get(part.param)):
            texts += [_MEDIUM + insert.media.kind for insert in inserts]
            has_media = True
        else:
            raise unsupported(part.param, f"with type {shown(part.label)} here")
    return _BREAK.join(["", *texts, ""]) if has_media else "\n".join(texts)


def _tool(tool: Tool) -> Json:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {name: value for name, value in fields.items() if value is not None}}


def _apply(tokenizer: Tokenizer, turns: list[Json], variables: Json) -> str:
    """Run the template. A turn that has media reaches it as a list of parts, and any other as a string."""

    def parts(content: str) -> list[dict[str, str]]:
        return [
            _MEDIA_PARTS[text.removeprefix(_MEDIUM)] if text.startswith(_MEDIUM) else {"type": "text", "text": text}
            for text in filter(None, content.split(_BREAK))
        ]

    turns = [
        turn | {"content": parts(turn["content"])} if _BREAK in (turn["content"] or "") else turn for turn in turns
    ]
    if thought := tokenizer.thought:
        turns = [_with_reasoning(turn, thought) if "reasoning_content" in turn else turn for turn in turns]
    return tokenizer.render(turns, **variables)


def _with_reasoning(turn: Json, thought: ThoughtForm) -> Json:
    """Put an earlier turn's reasoning where its family's template looks for it."""
    reasoning, content = turn["reasoning_content"], turn["content"]
    if thought.history == "part":
        parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
        return turn | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
    if thought.history == "thinking" and "tool_calls" in turn and content:  # the template takes only one of the two
        return turn | {"thinking": f"{reasoning}\n\n{content}", "content": ""}
    return turn | {thought.history: reasoning}


def _expand_placeholders(text: str, inserts: Sequence[Insert], param: str) -> str:
    """Replace each media placeholder that the template wrote with the text of its file's tokens."""
    placeholders = [insert.placeholder for insert in inserts]
    pieces = re.split(f"({'|'.join(map(re.escape, set(placeholders)))})(?!{BREAK})", text)
    if pieces[1::2] != placeholders:
        found = len(pieces) // 2
        message = f"the model's chat template shows {found} of the {len(inserts)} media; put them in user messages"
        raise invalid(param, message)
    pieces[1::2] = [insert.text for insert in inserts]
    return "".join(pieces)


def _apply_plain(tokenizer: Tokenizer, turns: list[Json], variables: Json) -> str:
    try:
        return _apply(tokenizer, turns, variables)
    except TemplateError:
        if len(turns) == 1 or turns[0]["role"] != "system":
            raise
        # Some templates refuse a system turn too, so its text goes at the start of the next one.
        first = turns[1] | {"content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}
        return _apply(tokenizer, [first, *turns[2:]], variables)
