"""Drive a running stack with LangChain, LiteLLM, guidellm and Cohere's client: `clients.py URL`.

It fails at the first wrong reply. The stack needs a text, an embedding and a reranking model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

import httpx
import pydantic

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or it fetches a price list as it is imported

ASK = [{"role": "user", "content": "How is the weather in Oslo?"}]


class Weather(pydantic.BaseModel):
    """Look up the weather in a city."""

    city: Literal["Oslo", "Lima"]


def langchain(url: str, model: str) -> None:
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI, OpenAI

    common = {"base_url": f"{url}/v1", "api_key": "none", "model": model, "temperature": 0, "max_retries": 0}
    chat = ChatOpenAI(**common, max_tokens=48, stream_usage=True)
    whole = chat.invoke(ASK)
    first, *rest = chat.stream(ASK)
    joined = sum(rest, first)
    assert joined.content == whole.content != ""
    assert joined.usage_metadata["output_tokens"] == whole.usage_metadata["output_tokens"]
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Weather, method=method).invoke(ASK), Weather)
    first, *rest = chat.bind_tools([Weather], tool_choice="Weather").stream(ASK)
    called = sum(rest, first)
    [call] = called.tool_calls
    Weather(**call["args"])
    chat.bind_tools([Weather]).invoke([*ASK, called, ToolMessage("Rain.", tool_call_id=call["id"])])
    assert all(OpenAI(**common, max_tokens=6).batch(["One, two,", "Once upon a"]))


def embeddings(url: str, _: str) -> None:
    """LangChain's default mode sends the ids of OpenAI's tokenizer."""
    import openai
    from langchain_openai import OpenAIEmbeddings

    model = httpx.get(f"{url}/v1/models/auto?kind=embedding").raise_for_status().json()["id"]
    common, texts = {"base_url": f"{url}/v1", "api_key": "none"}, ["A water mill.", "Привет, 世界 🙂", ""]
    as_text = OpenAIEmbeddings(**common, model=model, check_embedding_ctx_length=False).embed_documents(texts)
    assert OpenAIEmbeddings(**common).embed_documents(texts) == as_text
    assert OpenAIEmbeddings(**common).embed_query(texts[0]) == as_text[0] != as_text[1]
    try:
        OpenAIEmbeddings(**common, model=model).embed_query(texts[0])
    except openai.BadRequestError as error:
        assert "check_embedding_ctx_length=False" in str(error)
    else:
        raise AssertionError("another tokenizer's ids were taken for the model's")


def rerank(url: str, _: str) -> None:
    import cohere

    asked = {"model": "rerank-v3.5", "query": "What turns a mill?", "documents": ["Cats purr.", "Water turns a mill."]}
    [best] = cohere.ClientV2("none", base_url=url).rerank(**asked, top_n=1).results
    best_too, _ = cohere.Client("none", base_url=url).rerank(**asked, return_documents=True).results
    assert (best.index, best.relevance_score) == (1, best_too.relevance_score)
    assert best_too.document.text == asked["documents"][1]


def lite(url: str, model: str) -> None:
    import litellm

    common = {"api_base": f"{url}/v1", "api_key": "none", "model": f"openai/{model}", "temperature": 0}
    common |= {"max_tokens": 48, "messages": ASK}
    whole = litellm.completion(**common, stream_options={"include_usage": True}).choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in litellm.completion(**common, stream=True)) == whole
    Weather.model_validate_json(litellm.completion(**common, response_format=Weather).choices[0].message.content)
    tool = {"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}
    chunks = litellm.completion(**common, tools=[tool], tool_choice="required", parallel_tool_calls=False, stream=True)
    [call] = litellm.stream_chunk_builder(list(chunks)).choices[0].message.tool_calls
    Weather.model_validate_json(call.function.arguments)
    try:
        litellm.completion(**common | {"messages": [{"role": "user", "content": "word " * 200_000}]})
    except litellm.ContextWindowExceededError:
        return
    raise AssertionError("LiteLLM did not recognise an overflow")


def guidellm(url: str, model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "benchmarks.json"
        options = {
            "backend": f"kind=openai_http,target={url},model={model}",
            "profile": "kind=concurrent,streams=4",
            "constraint": "kind=max_requests,count=12",
            "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
            "output": f"kind=json,path={report}",
        }
        flags = [word for name, value in options.items() for word in (f"--{name}", value)]
        subprocess.run([Path(sys.executable).with_name("guidellm"), "run", "--disable-console", *flags], check=True)
        requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 12


def main() -> None:
    checks = {"langchain": langchain, "litellm": lite, "guidellm": guidellm, "embeddings": embeddings, "rerank": rerank}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--only", choices=checks)
    arguments = parser.parse_args()
    model = httpx.get(f"{arguments.url}/v1/models").json()["data"][0]["id"]
    for name in [arguments.only] if arguments.only else checks:
        checks[name](arguments.url, model)
        print(f"{name}: passed")


if __name__ == "__main__":
    main()
