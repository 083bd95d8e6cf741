"""LangGraph, on Chat Completions. Reads OPENAI_API_KEY, and OPENAI_API_BASE or OPENAI_BASE_URL."""

import sys

from langchain.agents import create_agent

import art_trace as art


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return "sunny"


graph = create_agent("openai:gpt-4o-mini", tools=[get_weather], system_prompt="Be brief.")


@art.trajectory
def answer(question: str, stream: bool = False) -> str:
    state = {"messages": [{"role": "user", "content": question}]}
    if not stream:
        return graph.invoke(state)["messages"][-1].content
    for mode, update in graph.stream(state, stream_mode=["messages", "values"]):
        if mode == "values":
            state = update
        elif update[0].type != "tool":
            print(update[0].content, end="", file=sys.stderr)
    return state["messages"][-1].content


if __name__ == "__main__":
    print(answer("Weather in Zürich?", stream="--stream" in sys.argv))
