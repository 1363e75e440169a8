"""The custom task whose job `additions.py` stores half done. The stored calls depend on it, so never change those."""

import asyncio
import os

import headrace


def stamp(key: str, words: list[str]) -> list[str]:
    return [key, os.environ["ERA"], *words]


@headrace.task("relay", version=3)
async def relay(words: list[str], context: headrace.Context) -> dict:
    """Has one of each kind of record in its journal when its last call is cut off."""
    await context.progress({"words": len(words)})
    short = await asyncio.gather(*(context.complete(word, max_tokens=4) for word in words))
    found = {"vectors": await context.embed(short), "before": await context.step(stamp, short)}
    try:
        await context.chat("Hi", model="absent")
    except headrace.CallFailed:
        await context.send("Then: ")
    long = await context.chat(" ".join(short), max_tokens=30, stream=True)
    return found | {"after": await context.step(stamp, [long])}
