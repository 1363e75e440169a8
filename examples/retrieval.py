"""Answers a question from documents: embed them, find the nearest, rerank those, and ask the chat model.

headrace serve --embedding-model sentence-transformers/all-MiniLM-L6-v2 \
    --rerank-model cross-encoder/ms-marco-MiniLM-L6-v2
python examples/retrieval.py "What is a headrace?"
"""

import os
import sys

from openai import OpenAI

DOCUMENTS = [
    "A headrace is the channel that brings water to a mill's wheel.",
    "The tailrace carries water away from the wheel and back to the river.",
    "A sluice gate lets the miller stop the flow for repairs.",
    "An overshot wheel is filled from above, and is turned by the water's weight.",
    "Millstones are dressed with furrows, which cut the grain and push the flour outwards.",
    "A windmill's fantail keeps its sails facing the wind.",
    "A weir raises the river's level above the mill.",
    "A millpond stores water overnight, to be used by day.",
]

url = os.environ.get("HEADRACE_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("HEADRACE_API_KEY", "none"))


def embed(texts: list[str]) -> list[list[float]]:
    return [it.embedding for it in client.embeddings.create(model="auto", input=texts).data]


def nearest(question: str, count: int) -> list[str]:
    """The model's vectors have a length of one, so their dot product is their cosine."""
    asked, *vectors = embed([question, *DOCUMENTS])
    cosines = [sum(a * b for a, b in zip(asked, vector, strict=True)) for vector in vectors]
    return [document for _, document in sorted(zip(cosines, DOCUMENTS, strict=True), reverse=True)[:count]]


def rerank(question: str, documents: list[str], count: int) -> list[str]:
    """OpenAI has no such route, so its package has no method for it."""
    body = {"query": question, "documents": documents, "top_n": count}
    return [documents[it["index"]] for it in client.post("/rerank", body=body, cast_to=object)["results"]]


def main(question: str = "What is a headrace?") -> None:
    sources = rerank(question, nearest(question, 4), 2)
    prompt = "\n".join([*sources, "", f"Using the text above, answer in one sentence: {question}"])
    messages = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(model="auto", messages=messages, temperature=0, max_tokens=48)
    print(*(f"Source: {it}" for it in sources), f"Answer: {reply.choices[0].message.content}", sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:2])
