"""Builds a response's output items from neutral events, and tells of each step as an event of the Responses API.

The events must be the same however the text arrives: token by token from a worker, or whole from a finished answer,
which does not say where its tokens ended. So deltas are cut by the text alone, at the end of each word.
"""

import re
from collections.abc import Callable, Sequence

from headrace.messages import Request
from headrace.protocols.openai.reply import call_id
from headrace.protocols.openai.responses.tools import functions_in
from headrace.requests.events import End, Event, Reasoning, Text, ToolCall
from headrace.requests.request import Json

_WORD = re.compile(r"(?=.)\s{0,12}\S{0,12}", re.DOTALL)  # bounded, since many scripts and all JSON need no spaces
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
# What each type of item calls its text in the names of events.
_TEXT_NAMES = {"message": "output_text", "reasoning": "reasoning_text", "function_call": "function_call_arguments"}
ITEM_ID = re.compile(rf"(?:{'|'.join(_ID_PREFIXES.values())})_(?P<response>.+)_\d+")


class Output:
    def __init__(self, request: Request, tools: Sequence[Json], emit: Callable[[str, Json], None]) -> None:
        """`emit` is given each event's type and fields."""
        self.items: list[Json] = []  # that are done
        self._request, self._emit = request, emit
        self._namespaced = {name: (space, it["name"]) for name, space, it in functions_in(tools) if space}
        self._item: Json = {}  # that is open
        self._place: Json = {}  # the fields by which events refer to its text
        self._words: list[str] = []
        self._unsent = ""

    def add(self, event: Event) -> None:
        match event:
            case Text(text) | Reasoning(text):
                if (kind := "message" if isinstance(event, Text) else "reasoning") != self._item.get("type"):
                    self._open(kind, {"role": "assistant"} if kind == "message" else {"summary": []})
                self._extend(text)
            case ToolCall(index, name, arguments):
                if name is not None:
                    namespace, name = self._namespaced.get(name, (None, name))
                    call = {"call_id": call_id(self._request, 0, index), "name": name, "arguments": ""}
                    self._open("function_call", call | {"namespace": namespace} if namespace else call)
                self._extend(arguments)
            case End():
                self._extend("", ended=True)

    def finish(self, complete: bool, logprobs: Sequence[Json]) -> None:
        """Close the last item. Agents take a complete reply with no message and no call for a fault."""
        if complete and self._item.get("type") in (None, "reasoning"):
            self.add(Text(""))
        self._close("completed" if complete else "incomplete", logprobs)

    def _open(self, kind: str, fields: Json) -> None:
        self._close("completed")
        id, index = f"{_ID_PREFIXES[kind]}_{self._request.id}_{len(self.items)}", len(self.items)
        self._item = {"id": id, "type": kind, "status": "in_progress", **fields}
        self._place = {"item_id": id, "output_index": index}
        if kind == "function_call":
            return self._emit("response.output_item.added", {"output_index": index, "item": self._item})
        self._place["content_index"] = 0
        self._emit("response.output_item.added", {"output_index": index, "item": self._item | {"content": []}})
        self._emit("response.content_part.added", self._place | {"part": self._part("", ())})

    def _extend(self, text: str, ended: bool = False) -> None:
        words = _WORD.findall(self._unsent + text)
        self._unsent = words.pop() if words and not ended else ""
        self._words += words
        for word in words:
            self._about_text("delta", {"delta": word})

    def _close(self, status: str, logprobs: Sequence[Json] = ()) -> None:
        if not self._item:
            return
        self._extend("", ended=True)
        item, text = self._item | {"status": status}, "".join(self._words)
        if item["type"] == "function_call":
            item["arguments"] = text
            self._about_text("done", {"name": item["name"], "arguments": text})
        else:
            item["content"] = [part := self._part(text, logprobs)]
            self._about_text("done", {field: part[field] for field in ("text", "logprobs") if field in part})
            self._emit("response.content_part.done", self._place | {"part": part})
        self._emit("response.output_item.done", {"output_index": len(self.items), "item": item})
        self.items.append(item)
        self._item, self._words = {}, []

    def _about_text(self, step: str, fields: Json) -> None:
        kind = self._item["type"]
        defaults: Json = {"logprobs": []} if kind == "message" else {}
        self._emit(f"response.{_TEXT_NAMES[kind]}.{step}", self._place | defaults | fields)

    def _part(self, text: str, logprobs: Sequence[Json]) -> Json:
        part = {"type": _TEXT_NAMES[self._item["type"]], "text": text}
        return part | {"annotations": [], "logprobs": logprobs} if self._item["type"] == "message" else part
