"""A tool loop in pydantic-ai, through both providers, whole and streamed."""

from collections.abc import AsyncIterable

from pydantic_ai import Agent, RunContext


def weather(city: str) -> str:
    return f"12 C in {city}"


async def read_events(context: RunContext, events: AsyncIterable[object]) -> None:
    async for _ in events:
        pass


for model in ("openai:default", "anthropic:default"):
    for handler in (None, read_events):
        output = (
            Agent(model, tools=[weather]).run_sync("How is the weather?", event_stream_handler=handler).output
        )
        assert "12 C in Lima" in output, output
        print(model, output)
