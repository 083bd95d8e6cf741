"""The OpenAI SDK, on Chat Completions. Reads OPENAI_API_KEY and OPENAI_BASE_URL."""

import json
import sys

from openai import OpenAI

import art_trace as art

WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    "strict": False,
}
client = OpenAI()


def get_weather(city: str) -> str:
    return "sunny"


@art.trajectory
def answer(question: str, stream: bool = False) -> str:
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    tools = [{"type": "function", "function": WEATHER}]
    request = {"model": "gpt-4o-mini", "messages": messages, "tools": tools}
    while True:
        if stream:
            with client.chat.completions.stream(**request) as events:
                for event in events:
                    if event.type == "content.delta":
                        print(event.delta, end="", file=sys.stderr)
                reply = events.get_final_completion().choices[0].message
        else:
            reply = client.chat.completions.create(**request).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.model_dump())
        for call in reply.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    print(answer("Weather in Zürich?", stream="--stream" in sys.argv))
