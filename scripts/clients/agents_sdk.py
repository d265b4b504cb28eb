"""A tool loop in OpenAI's Agents SDK, whole and streamed."""

import asyncio

from agents import Agent, Runner, function_tool


@function_tool
def weather(city: str) -> str:
    return f"12 C in {city}"


async def main() -> None:
    agent = Agent(name="Forecaster", model="default", tools=[weather])
    whole = await Runner.run(agent, "How is the weather?")
    streamed = Runner.run_streamed(agent, "How is the weather?")
    async for _ in streamed.stream_events():
        pass
    assert whole.final_output == streamed.final_output
    print(whole.final_output)


asyncio.run(main())
