"""Drive a running stack's Responses API with openai, the Agents SDK and pydantic-ai: `responses_api.py URL`.

Each runs a streamed tool loop and gets a structured reply, with one of OpenAI's model names and no other change than
the base URL. It fails at the first wrong reply. A small model seldom calls a tool, so the first turn requires it.
"""

import argparse
import asyncio
import os
from typing import Literal

import pydantic

MODEL = "gpt-6.1-sol"
ASK = "How is the weather in Oslo?"
City = Literal["Oslo", "Lima"]
asked: list[str] = []


class Place(pydantic.BaseModel):
    city: City


class Forecast(pydantic.BaseModel):
    city: City
    rain: bool


def weather(city: City) -> str:
    """Look up the weather in a city."""
    asked.append(city)
    return f"It is raining in {city}."


async def with_openai() -> None:
    import openai

    tools = [openai.pydantic_function_tool(Place, name="weather")]
    async with openai.AsyncOpenAI() as client:
        responses = client.responses
        async with responses.stream(model=MODEL, input=ASK, tools=tools, tool_choice="required") as stream:
            first = await stream.get_final_response()
        outputs = [
            {"type": "function_call_output", "call_id": it.call_id, "output": weather(it.parsed_arguments.city)}
            for it in first.output
        ]
        async with responses.stream(model=MODEL, input=outputs, previous_response_id=first.id) as stream:
            text = "".join([event.delta async for event in stream if event.type == "response.output_text.delta"])
            assert text == (await stream.get_final_response()).output_text != ""
        assert isinstance((await responses.parse(model=MODEL, input=ASK, text_format=Forecast)).output_parsed, Forecast)

        queued = await responses.create(model=MODEL, input=ASK, background=True)
        async with responses.stream(response_id=queued.id, starting_after=3) as stream:
            numbers = [event.sequence_number async for event in stream]
        assert numbers == list(range(4, numbers[-1] + 1))


async def with_agents() -> None:
    from agents import Agent, ModelSettings, Runner, function_tool

    agent = Agent("Forecaster", tools=[function_tool(weather)], model_settings=ModelSettings(tool_choice="required"))
    run = Runner.run_streamed(agent, ASK)
    events = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
    assert "".join(it.delta for it in events if it.type == "response.output_text.delta").endswith(run.final_output)
    assert isinstance((await Runner.run(Agent("Forecaster", output_type=Forecast), ASK)).final_output, Forecast)


async def with_pydantic_ai() -> None:
    from pydantic_ai import Agent, NativeOutput, RunContext

    def call_first(context: RunContext) -> dict:
        return {"tool_choice": "required"} if context.run_step == 1 else {}

    async with Agent(f"openai:{MODEL}", tools=[weather]).run_stream(ASK, model_settings=call_first) as run:
        assert "".join([text async for text in run.stream_text(delta=True)])
    for output_type, settings in ((Forecast, {}), (NativeOutput(Forecast), {"openai_background": True})):
        result = await Agent(f"openai:{MODEL}", output_type=output_type).run(ASK, model_settings=settings)
        assert isinstance(result.output, Forecast)


def main() -> None:
    checks = {"openai": with_openai, "agents": with_agents, "pydantic-ai": with_pydantic_ai}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--only", choices=checks)
    arguments = parser.parse_args()
    os.environ["OPENAI_BASE_URL"] = f"{arguments.url}/v1"
    os.environ["OPENAI_API_KEY"] = "none"
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # or it sends its traces to OpenAI
    for name in [arguments.only] if arguments.only else checks:
        asked.clear()
        asyncio.run(checks[name]())
        assert asked, "the tool was never called"
        print(f"{name}: passed")


if __name__ == "__main__":
    main()
