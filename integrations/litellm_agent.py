"""LiteLLM, on Chat Completions. Reads OPENAI_API_KEY and OPENAI_BASE_URL."""

import asyncio
import json
import sys

import litellm

import art_trace as art

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]


async def complete(messages: list, stream: bool) -> litellm.Message:
    response = await litellm.acompletion("openai/gpt-4o-mini", messages, tools=TOOLS, stream=stream)
    if stream:
        chunks = []
        async for chunk in response:
            chunks.append(chunk)
            print(chunk.choices[0].delta.content or "", end="", file=sys.stderr)
        response = litellm.stream_chunk_builder(chunks)
    return response.choices[0].message


@art.trajectory
async def answer(question: str, stream: bool = False) -> str:
    functions = {"get_weather": lambda city: "sunny"}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    while (reply := await complete(messages, stream)).tool_calls:
        messages.append(reply)
        for call in reply.tool_calls:
            result = functions[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return reply.content


if __name__ == "__main__":
    print(asyncio.run(answer("Weather in Zürich?", stream="--stream" in sys.argv)))
