"""The Anthropic SDK, on Messages. Reads ANTHROPIC_API_KEY and ANTHROPIC_BASE_URL."""

import sys

from anthropic import Anthropic

import art_trace as art

WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}},
}
client = Anthropic()


def get_weather(city: str) -> str:
    return "sunny"


@art.trajectory
def answer(question: str, stream: bool = False) -> str:
    messages = [{"role": "user", "content": question}]
    request = {"model": "claude-haiku-4-5", "max_tokens": 200, "system": "Be brief."}
    while True:
        if stream:
            with client.messages.stream(**request, messages=messages, tools=[WEATHER]) as events:
                for text in events.text_stream:
                    print(text, end="", file=sys.stderr)
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request, messages=messages, tools=[WEATHER])
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": get_weather(**block.input)}
            for block in reply.content
            if block.type == "tool_use"
        ]
        if not results:
            return "".join(block.text for block in reply.content if block.type == "text")
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": results})


if __name__ == "__main__":
    print(answer("Weather in Zürich?", stream="--stream" in sys.argv))
