"""A custom task: summarises a document's parts side by side, and files the result with another service."""

import asyncio
import os
import textwrap

import httpx
from pydantic import BaseModel, Field

import headrace

ARCHIVE_URL = os.environ.get("ARCHIVE_URL", "http://127.0.0.1:8080/summaries")
TLS = httpx.create_ssl_context()  # slow, so made once, before the jobs' processes are forked


class Document(BaseModel):
    text: str = Field(min_length=1)
    part_characters: int = Field(2000, ge=100)


class Summary(BaseModel):
    tone: str
    points: list[str]
    archive_id: int


async def archive(key: str, points: list[str]) -> int:
    """A step may run twice, always with one key, so the service can ignore the repeat."""
    async with httpx.AsyncClient(verify=TLS) as http:
        reply = await http.post(ARCHIVE_URL, json={"points": points}, headers={"Idempotency-Key": key})
    return int(reply.raise_for_status().json()["id"])


@headrace.task("summarise", version=1)
async def summarise(document: Document, context: headrace.Context) -> Summary:
    """Summarise a long document, and file the summary."""
    parts = textwrap.wrap(document.text, document.part_characters)
    if not parts:
        context.fail("the document has only spaces")
    await context.progress({"parts": len(parts)})
    points = await asyncio.gather(*(context.chat(f"Summarise in one sentence:\n{it}", max_tokens=60) for it in parts))
    tone = await context.chat(f"What is the tone of this?\n{points[0]}", choices=["positive", "neutral", "negative"])
    return Summary(tone=tone, points=points, archive_id=await context.step(archive, points))
