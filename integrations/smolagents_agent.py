"""smolagents, on Chat Completions. Reads OPENAI_API_KEY and OPENAI_BASE_URL."""

import sys

from smolagents import ChatMessageStreamDelta, LogLevel, OpenAIModel, ToolCallingAgent, tool

import art_trace as art


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    return "sunny"


@art.trajectory
def answer(question: str, stream: bool = False) -> str:
    model = OpenAIModel("gpt-4o-mini")
    agent = ToolCallingAgent(
        [get_weather], model, stream_outputs=stream, verbosity_level=LogLevel.OFF
    )
    if not stream:
        return str(agent.run(question))
    for step in agent.run(question, stream=True):
        if isinstance(step, ChatMessageStreamDelta):
            for call in step.tool_calls or []:
                print(call.function.arguments or "", end="", file=sys.stderr)
    return str(step.output)


if __name__ == "__main__":
    print(answer("Weather in Zürich?", stream="--stream" in sys.argv))
