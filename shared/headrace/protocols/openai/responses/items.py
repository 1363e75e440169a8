"""A conversation's items: as the neutral request's messages, and as they are listed."""

from collections.abc import Mapping, Sequence

from headrace.protocols.openai.responses.bodies import Item, ItemPart
from headrace.protocols.openai.responses.tools import full_name
from headrace.protocols.openai.turns import arguments_of
from headrace.protocols.parsing import check_structure
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.request import Json, MediaPart, Message, ToolCall

_NEEDED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}
_CONTENT_FIELD = {"input_text": "text", "output_text": "text", "refusal": "refusal", "input_image": "image_url"}


def messages_of(instructions: str | None, items: Mapping[str, Item]) -> list[Message]:
    """Join items into turns. Each item's key is its place in the client's body."""
    check_structure([it.arguments.encode() for it in items.values() if it.arguments], "the text of the arguments")
    messages = [Message("system", [instructions])] if instructions else []
    calls = set[str | None]()
    for param, item in items.items():
        _check(item, param)
        if item.kind == "function_call_output":
            if item.call_id not in calls:
                message = f"no function_call before {param} has the call_id {shown(item.call_id)}"
                raise invalid(f"{param}.call_id", message)
            messages.append(Message("tool", _parts(item.output, f"{param}.output"), tool_call_id=item.call_id))
            continue
        role = item.role if item.role and item.kind == "message" else "assistant"
        role = "system" if role == "developer" else role
        # A reply's items are one turn. So are the opening system messages, since many templates take only one.
        continues = role == "assistant" or (role == "system" and len(messages) == 1)
        if not (continues and messages and messages[-1].role == role):
            messages.append(Message(role, []))
        turn = messages[-1]
        if item.kind == "message":
            turn.parts += _parts(item.content, f"{param}.content")
        elif item.kind == "reasoning":
            turn.reasoning = "\n".join(filter(None, [turn.reasoning, *_texts(item.content or item.summary)])) or None
        else:
            calls.add(item.call_id)
            name = full_name(item.namespace, item.name)
            turn.tool_calls.append(ToolCall(item.call_id or "", name, arguments_of(item.arguments or "")))
    return messages


def _check(item: Item, param: str) -> None:
    if item.kind not in _NEEDED:
        raise unsupported(param, f"with type {shown(item.kind)} here; the types are {', '.join(_NEEDED)}")
    for field in _NEEDED[item.kind]:
        if getattr(item, field) is None:
            raise invalid(f"{param}.{field}", f"{param} needs the field {field}", "missing_required_parameter")


def _texts(content: str | list[ItemPart] | None) -> list[str]:
    return [content] if isinstance(content, str) else [part.text or "" for part in content or ()]


def _parts(content: str | list[ItemPart] | None, param: str) -> list[str | MediaPart]:
    if isinstance(content, str):
        return [content]
    return [_part(part, f"{param}[{number}]") for number, part in enumerate(content or ())]


def _part(part: ItemPart, param: str) -> str | MediaPart:
    if (field := _CONTENT_FIELD.get(part.type)) is None:
        raise unsupported(param, f"with type {shown(part.type)} here; the types are {', '.join(_CONTENT_FIELD)}")
    content: str | None = getattr(part, field)
    if content is None:
        raise invalid(param, f"{param} needs the field {field}", "missing_required_parameter")
    return MediaPart("image", content, param, part.type, part.detail) if part.type == "input_image" else content


def fill_ids(items: Sequence[Item], response: str) -> None:
    """Give an id to each of a response's input items that has none of its own, since pages are found by them."""
    seen = {None, ""}
    for number, item in enumerate(items):
        if item.id in seen:
            item.id = f"in_{response}_{number}"
        seen.add(item.id)


def listed(item: Item) -> Json:
    """Write an input item in full, whichever short forms the client used."""
    fields: Json = {"id": item.id, "type": item.kind, "status": "completed"}
    fields |= {field: getattr(item, field) for field in _NEEDED[item.kind]}
    if item.kind == "message":
        fields["content"] = _listed_parts(item.content, item.role == "assistant")
    elif item.kind == "reasoning":
        fields["summary"] = [{"type": "summary_text", "text": text} for text in _texts(item.summary)]
        fields["content"] = [{"type": "reasoning_text", "text": text} for text in _texts(item.content)]
    elif isinstance(item.output, list):
        fields["output"] = _listed_parts(item.output, False)
    return fields | {"namespace": item.namespace} if item.namespace else fields


def _listed_parts(content: str | list[ItemPart] | None, is_output: bool) -> list[Json]:
    text: Json = {"type": "output_text", "annotations": [], "logprobs": []} if is_output else {"type": "input_text"}
    return [
        text | {"text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": part.source, "detail": part.detail or "auto"}
        for part in _parts(content, "")
    ]
