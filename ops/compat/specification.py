"""Validate a running stack's replies against OpenAI's specification (openapi.yaml of openai/openai-openapi)."""

import argparse
import json
from pathlib import Path
from typing import Any

import httpx
import jsonschema
import yaml

CHAT = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8}
TEXT = {"prompt": ["One, two,", "Once upon a"], "max_tokens": 4}
TOOL = {"type": "function", "function": {"name": "wave"}}
BODIES = [
    TEXT,
    TEXT | {"n": 2, "logprobs": 2},
    TEXT | {"echo": True, "logprobs": 1},
    {"model": "auto", "prompt": "Which is a planet?\nA. Mars\nB. Paris\nAnswer:", "max_tokens": 8},
    CHAT,
    CHAT | {"n": 2, "logprobs": True, "top_logprobs": 2},
    CHAT | {"response_format": {"type": "json_object"}},
    CHAT | {"tools": [TOOL], "tool_choice": TOOL, "max_tokens": 60},
]
WAVE = {"type": "function", "name": "wave"}
CALLED = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "input_text", "text": "Wave."}]},
    {"type": "reasoning", "summary": []},
    {"role": "assistant", "content": "I will."},
    {"type": "function_call", "call_id": "1", "name": "wave", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "Done."},
]
RESPONSES = [
    {"instructions": "Answer in one word.", "metadata": {"topic": "greeting"}},
    {"max_output_tokens": 2, "top_logprobs": 2},
    {"text": {"format": {"type": "json_object"}}, "background": True},
    {"text": {"format": {"type": "json_schema", "name": "flag", "schema": {"type": "boolean"}}}, "top_logprobs": 1},
    {"tools": [WAVE, {"type": "web_search"}], "tool_choice": WAVE},
    {"tools": [{"type": "namespace", "name": "hand", "description": "", "tools": [WAVE]}], "tool_choice": "required"},
    {"tools": [WAVE], "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [WAVE]}, "input": CALLED},
]


def as_json_schema(node: Any) -> Any:
    """The specification mixes in OpenAPI 3.0's `nullable`."""
    if isinstance(node, list):
        return [as_json_schema(item) for item in node]
    if not isinstance(node, dict):
        return node
    plain = {key: as_json_schema(value) for key, value in node.items()}
    return {"anyOf": [plain, {"type": "null"}]} if node.get("nullable") is True else plain


def admit_what_openai_sends(schemas: dict) -> None:
    """OpenAI's own completions have nulls that its schema leaves out: in chunks, and for a prompt's first token."""
    choice = schemas["CreateCompletionResponse"]["properties"]["choices"]["items"]["properties"]
    for name in ("token_logprobs", "top_logprobs"):
        listing = choice["logprobs"]["anyOf"][0]["properties"][name]
        listing["prefixItems"] = [listing["items"] | {"nullable": True}]
    schemas["CompletionChunk"] = json.loads(json.dumps(schemas["CreateCompletionResponse"]))
    schemas["CompletionChunk"]["properties"]["choices"]["items"]["properties"]["finish_reason"]["nullable"] = True


def replies(http: httpx.Client) -> list[tuple[str, Any]]:
    models = http.get("/v1/models").json()
    model = models["data"][0]["id"]
    found = [("ListModelsResponse", models), ("Model", http.get(f"/v1/models/{model}").json())]
    for body in BODIES:
        chat, body = "messages" in body, {"model": model, "seed": 1} | body
        path = "/v1/chat/completions" if chat else "/v1/completions"
        whole = http.post(path, json=body).raise_for_status().json()
        found.append(("CreateChatCompletionResponse" if chat else "CreateCompletionResponse", whole))
        stream = http.post(path, json=body | {"stream": True, "stream_options": {"include_usage": True}})
        chunks = [json.loads(line[6:]) for line in stream.raise_for_status().text.split("\n") if line[:7] == "data: {"]
        found += [("CreateChatCompletionStreamResponse" if chat else "CompletionChunk", chunk) for chunk in chunks]
    for wrong in ({"temperature": 9}, {"model": "no-such-model"}):
        found.append(("ErrorResponse", http.post("/v1/chat/completions", json=CHAT | wrong).json()))
    return found


def responses(http: httpx.Client) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def call(schema: str, method: str, path: str, body: dict | None = None) -> Any:
        found.append((schema, http.request(method, f"/v1/responses{path}", json=body).raise_for_status().json()))
        return found[-1][1]

    def stream(method: str, path: str, body: dict | None = None) -> None:
        lines = http.request(method, f"/v1/responses{path}", json=body).raise_for_status().text.split("\n")
        found.extend(("ResponseStreamEvent", json.loads(line[6:])) for line in lines if line.startswith("data: "))

    for body in RESPONSES:
        body = {"input": "Say hello.", "max_output_tokens": 48, "seed": 1} | body
        stream("POST", "", body | {"stream": True})
        id = found[-1][1]["response"]["id"]
        call("Response", "GET", f"/{id}")
        call("TokenCountsResource", "POST", "/input_tokens", body)
        id = call("Response", "POST", "", body | {"previous_response_id": id})["id"]
        call("ResponseItemList", "GET", f"/{id}/input_items")
    id = call("Response", "POST", "", {"input": "Count.", "background": True, "ignore_eos": True})["id"]
    call("Response", "POST", f"/{id}/cancel")
    stream("GET", f"/{id}?stream=true")
    return [*found, ("ErrorResponse", http.get("/v1/responses/resp_0").json())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("specification", type=Path)
    arguments = parser.parse_args()
    schemas = yaml.load(arguments.specification.read_text(), yaml.CSafeLoader)["components"]["schemas"]
    admit_what_openai_sends(schemas)
    components = {"schemas": as_json_schema(schemas)}
    with httpx.Client(base_url=arguments.url, timeout=600) as http:
        found, wrong = replies(http) + responses(http), 0
    for name, reply in found:
        validator = jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components})
        if error := jsonschema.exceptions.best_match(validator.iter_errors(reply)):
            print(f"{name} at {error.json_path}: {error.message}")
            wrong += 1
    print(json.dumps({"replies_and_chunks": len(found), "invalid": wrong}))
    raise SystemExit(wrong > 0)


if __name__ == "__main__":
    main()
