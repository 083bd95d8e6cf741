"""Pydantic AI, on Responses. Reads OPENAI_API_KEY and OPENAI_BASE_URL."""

import asyncio
import sys

from pydantic_ai import Agent

import art_trace as art

agent = Agent("openai:gpt-4o-mini", instructions="Be brief.")


@agent.tool_plain
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return "sunny"


@art.trajectory
async def answer(question: str, stream: bool = False) -> str:
    if not stream:
        return (await agent.run(question)).output
    async with agent.run_stream(question) as result:
        async for text in result.stream_text(delta=True, debounce_by=None):
            print(text, end="", file=sys.stderr)
        return await result.get_output()


if __name__ == "__main__":
    print(asyncio.run(answer("Weather in Zürich?", stream="--stream" in sys.argv)))
