"""Which tools a reply may call, and how a model is told of them when its chat template cannot."""

import json
from dataclasses import dataclass
from functools import lru_cache

import msgspec

from headrace.protocols.openai.bodies import ChatBody, Function, Json, Tool, ToolChoice
from headrace.requests.errors import invalid
from headrace.tokenizer import CALL, CALL_END, TemplateError, Tokenizer


@dataclass(frozen=True)
class Calling:
    functions: list[Function]
    required: bool
    parallel: bool


def calling_of(body: ChatBody, tokenizer: Tokenizer | None = None) -> Calling | None:
    """None where the reply cannot call anything."""
    functions = {tool.function.name: tool.function for tool in body.tools or ()}
    if len(functions) < len(body.tools or ()):
        raise invalid("tools", "two tools have the same name; give each its own")
    choice, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
    if not isinstance(choice, ToolChoice):
        names, required = list(functions) if choice != "none" else [], choice == "required"
    elif choice.type == "function" and choice.function:
        names, required, parallel = [choice.function.name], True, False
    elif choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        names, required = [tool.function.name for tool in allowed.tools], allowed.mode == "required"
    else:
        raise invalid("tool_choice", f"tool_choice of type {choice.type} needs the field {choice.type}")
    for name in names:
        if name not in functions:
            raise invalid("tool_choice", f"tool_choice names {name}, which is not among the tools")
    if required and not names:
        raise invalid("tool_choice", "tool_choice requires a call, but there are no tools")
    if required and body.parallel_tool_calls is None and tokenizer and not template_has_tools(tokenizer):
        parallel = False  # forced into a framing that it never learnt, a model repeats its call and never ends
    return Calling([functions[name] for name in dict.fromkeys(names)], required, parallel) if names else None


def described(tool: Tool) -> Json:
    function = msgspec.to_builtins(tool.function)
    function.pop("strict", None)
    return {"type": "function", "function": function}


@lru_cache(maxsize=16)
def template_has_tools(tokenizer: Tokenizer) -> bool:
    """Whether the template shows tools, calls and their results, with calls written as the grammar writes them."""
    call = {"name": "probe", "arguments": {"key": 1}}
    messages: list[Json] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "0", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "0", "content": "probe-result"},
    ]
    tool = Tool("function", Function("probe", "probe-description", {"type": "object", "properties": {}}))
    try:
        text = tokenizer.render(messages, tools=[described(tool)])
    except TemplateError:
        return False
    return all(sign in text for sign in ("probe-description", _written(call), "probe-result"))


def in_plain_turns(messages: list[Json], tools: list[Json]) -> list[Json]:
    """The conversation with its tools, calls and results as text, in alternating turns that any template takes."""
    turns: list[Json] = []
    after_result = False
    for message in messages:
        role, parts = message["role"], [message["content"]]
        parts += [_written(call["function"]) for call in message.get("tool_calls", ())]
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        text = "\n".join(filter(None, parts))
        if after_result and role == "user":
            turns[-1]["content"] += f"\n{text}"
        else:
            turns.append({"role": role, "content": text})
        after_result = message["role"] == "tool"
    if tools:
        if turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": ""})
        turns[0]["content"] = f"{turns[0]['content']}\n\n{_instructions(tools)}".lstrip()
    return turns


def _instructions(tools: list[Json]) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You have these functions, each with the JSON Schema of its arguments:\n{listing}\n\n"
        "When one of them helps, call it by replying in exactly this form:\n"
        f'{CALL}\n{{"name": "the function\'s name", "arguments": {{"argument": "value"}}}}\n{CALL_END}\n'
        "Its result then comes in <tool_response> tags. When none helps, answer in plain words."
    )


def _written(call: Json) -> str:
    return f"{CALL}\n{json.dumps(call, ensure_ascii=False)}\n{CALL_END}"
