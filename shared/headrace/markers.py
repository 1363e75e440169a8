"""What a model writes around its thinking, and around a call of a tool."""

THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END = "<tool_call>", "</tool_call>"
