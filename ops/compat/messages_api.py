"""Drive a running stack's Messages API with pydantic-ai's Anthropic model: `messages_api.py URL`.

It runs a streamed tool loop and gets a structured reply in both of its ways, and fails at the first wrong reply.
"""

import argparse
import asyncio
import os

from pydantic_ai import Agent, NativeOutput
from responses_api import ASK, Forecast, asked, weather

MODEL = "anthropic:claude-sonnet-4-5"  # one for which pydantic-ai lets a call be required


async def check() -> None:
    def settings(context):  # a small model seldom calls a tool unless it must
        return {"tool_choice": "required"} if context.run_step == 1 else {}

    async with Agent(MODEL, tools=[weather]).run_stream(ASK, model_settings=settings) as run:
        assert await run.get_output() and asked
    for output_type in Forecast, NativeOutput(Forecast):
        assert isinstance((await Agent(MODEL, output_type=output_type).run(ASK)).output, Forecast)
    print("pydantic-ai: passed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    os.environ.update(ANTHROPIC_BASE_URL=parser.parse_args().url, ANTHROPIC_API_KEY="none")
    asyncio.run(check())
