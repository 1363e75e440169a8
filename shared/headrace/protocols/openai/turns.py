"""Turns the messages and tools of an OpenAI chat into neutral ones."""

from contextlib import suppress

import msgspec

from headrace.protocols.openai import bodies
from headrace.protocols.openai.bodies import ChatBody
from headrace.protocols.parsing import decoded, too_deep
from headrace.requests import request as neutral
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.request import Json


def tool_of(tool: bodies.Tool, param: str) -> neutral.Tool:
    function = tool.function
    strict = tool.strict if function.strict is None else function.strict
    return neutral.Tool(function.name, function.description, function.parameters, strict, f"{param}.function.name")


def tool_choice_of(body: ChatBody) -> neutral.ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if not isinstance(choice, bodies.ToolChoice):
        return neutral.ToolChoice([] if choice == "none" else None, choice == "required", parallel)
    if choice.type == "function" and choice.function:
        return neutral.ToolChoice([choice.function.name], required=True, parallel=False)
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        return neutral.ToolChoice([tool.function.name for tool in allowed.tools], allowed.mode == "required", parallel)
    raise invalid("tool_choice", f"tool_choice of type {choice.type} needs the field {choice.type}")


def message_of(message: bodies.Message, param: str) -> neutral.Message:
    if message.content is None and message.role != "assistant":
        raise invalid(f"{param}.content", f"{param} needs content")
    if isinstance(message.content, list):
        parts = [_part(part, f"{param}.content[{number}]") for number, part in enumerate(message.content)]
    elif message.audio and not (message.content or message.audio.transcript):
        raise invalid(f"{param}.audio", f"{param} needs content: a spoken answer is not kept under its id")
    else:
        parts = [message.content or (message.audio and message.audio.transcript) or message.refusal or ""]
    role = "system" if message.role == "developer" else message.role
    calls = [*map(_tool_call, message.tool_calls or ())]
    return neutral.Message(role, parts, message.name, message.reasoning_content, calls, message.tool_call_id)


def _part(part: bodies.Part, param: str) -> str | neutral.MediaPart:
    """Read a content part. Each type keeps its content in the field of the same name."""
    if part.type not in ("text", "refusal", "image_url", "video_url", "input_audio"):
        raise unsupported(param, f"with type {shown(part.type)} here")
    content, is_text = getattr(part, part.type), part.type in ("text", "refusal")
    if content is None:
        code = "invalid_value" if is_text else "missing_required_parameter"
        raise invalid(param, f"{param} needs the field {part.type}", code)
    if is_text:
        return str(content)
    if isinstance(content, bodies.Recording):
        return neutral.MediaPart("audio", content.data, param, part.type)
    link = bodies.Link(content) if isinstance(content, str) else content
    return neutral.MediaPart("image" if part.type == "image_url" else "video", link.url, param, part.type, link.detail)


def _tool_call(call: bodies.ToolCall) -> neutral.ToolCall:
    return neutral.ToolCall(call.id, call.function.name, arguments_of(call.function.arguments))


def arguments_of(given: str | Json) -> Json | str:
    """Read an earlier call's arguments. OpenAI sends them as JSON text, and chat templates take them as an object."""
    arguments = given or "{}"
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError, RecursionError):
            if isinstance(value := decoded(arguments.encode()), dict) and not too_deep(value):
                return value
    return arguments
