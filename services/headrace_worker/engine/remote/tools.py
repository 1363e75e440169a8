"""Collects a reply that may call tools, and writes it as the text that the gateway reads calls from.

A server that shows tools to its model gets them as they are. For any other they are described in the messages, and a
JSON Schema holds the reply to one call or one answer.
"""

import json
from contextlib import suppress
from typing import Any

from headrace.families import CALLS, DEFAULT_CALL
from headrace.tokenizer import THINK, THINK_END
from headrace_worker.engine.detokenizer import Stops
from headrace_worker.engine.interface import EngineError
from headrace_worker.engine.remote.dialects import Json
from headrace_worker.engine.remote.server import Piece

_FORM = CALLS[DEFAULT_CALL]
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_ANSWER = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
_LONGEST_ESCAPE = 12  # characters, of a surrogate pair in JSON


class ToolReply:
    def __init__(self, conversation: Json, described: bool) -> None:
        self._conversation = conversation
        self._described = described
        self._thought = self._content = ""
        self._calls: dict[int, tuple[str, str]] = {}  # the name and the arguments so far, by the server's index

    def add(self, piece: Piece) -> None:
        self._thought += piece.thought
        self._content += piece.content
        for call in (piece.delta.tool_calls or ()) if piece.delta else ():
            name, arguments = self._calls.get(call.index, ("", ""))
            self._calls[call.index] = name or call.function.name or "", arguments + (call.function.arguments or "")

    def text(self, stops: Stops, cut_short: bool) -> str:
        """Return the whole reply. A call that the token limit `cut_short` is left out."""
        content, calls = self._content, [(name, _parsed(text or "{}")) for name, text in self._calls.values()]
        if self._described:
            content, calls = _read_described(content, cut_short)
        elif cut_short and calls and _parsed([*self._calls.values()][-1][1]) is None:
            calls.pop()
        names = [tool["function"]["name"] for tool in self._conversation["tools"]]
        for name, arguments in calls:
            if name not in names:
                raise EngineError(f"the upstream server called {name!r:.80}, which is not among the tools")
            if not isinstance(arguments, dict):
                raise EngineError(f"the upstream server called {name} with arguments that are no JSON object")

        content = stops.release(content) + stops.flush() if stops.strings else content
        if not (calls or cut_short or stops.stopped) and self._conversation["tool_choice"] == "required":
            raise EngineError("the upstream server called no tool, though tool_choice requires a call")
        written = [
            _FORM.text(name, json.dumps(arguments, ensure_ascii=False))
            for name, arguments in calls[: None if self._conversation["parallel_tool_calls"] else 1]
        ]
        thought = f"{THINK}{_defused(self._thought, THINK_END)}{THINK_END}" if self._thought else ""
        return thought + _defused(content, _FORM.marker) + ("" if stops.stopped else "\n".join(written))


def described(conversation: Json) -> Json:
    """Rewrite a conversation as plain turns, in which the tools, calls and results are text."""
    turns: list[Json] = []
    for message in conversation["messages"]:
        role, texts = message["role"], [message["content"]]
        for function in (call["function"] for call in message.get("tool_calls", ())):
            texts.append(f'{{"name": {json.dumps(function["name"])}, "arguments": {function["arguments"]}}}')
        if role == "tool":
            role, texts = "user", [f"The function returned: {message['content']}"]
        if turns and turns[-1]["role"] == role:  # many templates want roles to alternate
            texts.insert(0, turns.pop()["content"])
        turns.append({"role": role, "content": "\n".join(filter(None, texts))})
    if "tools" in conversation:  # in the first turn, whatever its role, since some templates refuse a system turn
        turns[0]["content"] = f"{_instructions(conversation)}\n\n{turns[0]['content']}"
    return {name: it for name, it in conversation.items() if name not in _TOOL_FIELDS} | {"messages": turns}


def reply_schema(conversation: Json) -> Json:
    """The schema of a reply to a `described` conversation."""
    options: list[Json] = [] if conversation["tool_choice"] == "required" else [_ANSWER]
    definitions: Json = {}
    for number, tool in enumerate(conversation["tools"]):
        # References start at a schema's root, so each tool's definitions move there, under names of their own.
        own, text = f"tool{number}", json.dumps(tool["function"].get("parameters") or {"properties": {}})
        for old in ("$defs", "definitions"):
            text = text.replace(f'"$ref": "#/{old}/', f'"$ref": "#/$defs/{own}-')
        schema = {"type": "object"} | json.loads(text.replace('"$ref": "#"', f'"$ref": "#/$defs/{own}"'))
        moved = schema.pop("$defs", {}) | schema.pop("definitions", {})
        definitions |= {own: schema} | {f"{own}-{name}": it for name, it in moved.items()}
        call = {"name": {"const": tool["function"]["name"]}, "arguments": {"$ref": f"#/$defs/{own}"}}
        options.append({"type": "object", "properties": call, "required": [*call]})
    return {"anyOf": [option | {"additionalProperties": False} for option in options], "$defs": definitions}


def _instructions(conversation: Json) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in conversation["tools"])
    text = (
        f"You have these functions, each with the JSON Schema of its arguments:\n{listing}\n\n"
        'To call one, reply {"name": "the function\'s name", "arguments": {"argument": "value"}}.'
    )
    answering = ' To answer the user, reply {"answer": "your words"}.'
    return text if conversation["tool_choice"] == "required" else text + answering


def _read_described(text: str, cut_short: bool) -> tuple[str, list[tuple[str, Any]]]:
    """Split a reply under `reply_schema` into its answer and its calls."""
    closed = [text[: len(text) - cut] + '"}' for cut in range(_LONGEST_ESCAPE * cut_short)]
    for candidate in (text, *closed):
        match _parsed(candidate):
            case {"answer": str(answer)}:
                return answer.encode(errors="ignore").decode(), []  # half of a surrogate pair is no text
            case {"name": str(name), "arguments": arguments} if candidate is text:
                return "", [(name, arguments)]
    if cut_short:
        return "", []
    raise EngineError("the upstream server did not hold the reply to the tools' schemas; its log may say why")


def _defused(text: str, marker: str) -> str:
    """Put a zero-width space into a marker that the server left in the text, or the gateway would act on it."""
    return text.replace(marker, f"{marker[0]}\u200b{marker[1:]}")


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
