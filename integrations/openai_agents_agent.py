"""OpenAI Agents, on Responses. Reads OPENAI_API_KEY and OPENAI_BASE_URL."""

import asyncio
import sys

from agents import Agent, Runner, function_tool

import art_trace as art


@function_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return "sunny"


agent = Agent(name="weather", model="gpt-4o-mini", instructions="Be brief.", tools=[get_weather])


@art.trajectory
async def answer(question: str, stream: bool = False) -> str:
    if not stream:
        return (await Runner.run(agent, question)).final_output
    result = Runner.run_streamed(agent, question)
    async for event in result.stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            print(event.data.delta, end="", file=sys.stderr)
    return result.final_output


if __name__ == "__main__":
    print(asyncio.run(answer("Weather in Zürich?", stream="--stream" in sys.argv)))
