"""A response's tools: which of them stand, and what the model calls them."""

from collections.abc import Iterator, Sequence

from headrace.protocols.openai.bodies import MAX_TOOLS
from headrace.protocols.openai.responses.bodies import ResponseBody, ResponseTool, ResponseToolChoice
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.request import Json, Tool, ToolChoice


def full_name(namespace: str | None, name: str | None) -> str:
    """Join a function's namespace and name, since no chat template knows of namespaces."""
    return f"{namespace}.{name or ''}" if namespace else name or ""


def standing(tools: Sequence[ResponseTool]) -> list[Json]:
    """Write the tools that the model can be given, as the reply shows them."""
    found = []
    for tool in tools:
        inside = [_function(it) for it in tool.tools or () if it.type == "function"]
        if tool.type == "function":
            found.append(_function(tool))
        elif tool.type == "namespace" and inside:
            head = {"type": "namespace", "name": tool.name or "", "description": tool.description or ""}
            found.append(head | {"tools": inside})
    return found


def _function(tool: ResponseTool) -> Json:
    return {field: getattr(tool, field) for field in ("type", "name", "description", "parameters", "strict")}


def functions_in(tools: Sequence[Json]) -> Iterator[tuple[str, str | None, Json]]:
    """Yield the full name, the namespace and the fields of each function among the standing tools."""
    for tool in tools:
        namespace = tool["name"] if "tools" in tool else None
        for function in tool.get("tools", [tool]):
            yield full_name(namespace, function["name"]), namespace, function


def neutral_tools(tools: Sequence[Json]) -> list[Tool]:
    found = []
    for name, _, function in functions_in(tools):
        if not function["name"]:
            raise invalid("tools", "each function in tools needs a name", "missing_required_parameter")
        found.append(Tool(name, function["description"], function["parameters"], function["strict"]))
    if len(found) > MAX_TOOLS:
        raise invalid("tools", f"tools has {len(found)} functions, and the limit is {MAX_TOOLS}")
    return found


def tool_choice_of(body: ResponseBody) -> tuple[ToolChoice, str | Json]:
    """Read the tool choice. Returns it in neutral terms, and as the reply shows it."""
    choice, parallel = body.tool_choice or "auto", body.parallel_tool_calls
    if not isinstance(choice, ResponseToolChoice):
        return ToolChoice([] if choice == "none" else None, choice == "required", parallel), choice
    if choice.type == "function" and choice.name:
        return ToolChoice([choice.name], required=True, parallel=False), {"type": "function", "name": choice.name}
    if choice.type == "allowed_tools" and choice.tools is not None:
        names = [name for name, _, _ in functions_in(standing(choice.tools))]
        allowed = [{"type": "function", "name": name} for name in names]
        shown_as = {"type": choice.type, "mode": choice.mode or "auto", "tools": allowed}
        return ToolChoice(names, choice.mode == "required", parallel), shown_as
    if field := {"function": "name", "allowed_tools": "tools"}.get(choice.type):
        message = f"tool_choice of type {choice.type} needs the field {field}"
        raise invalid("tool_choice", message, "missing_required_parameter")
    raise unsupported("tool_choice", f"with type {shown(choice.type)} here, since only functions can be called")
