"""An email research agent on the plain OpenAI SDK. The decorator is its only tie to art-trace."""

import json

from inbox import search_inbox
from openai import OpenAI

import art_trace as art

client = OpenAI()

MODEL = "gpt-4o-mini"  # In training, the local policy answers to this name.
SEARCH = {
    "type": "function",
    "function": {
        "name": "search_inbox",
        "description": "Find the email about a meeting.",
        "parameters": {
            "type": "object",
            "properties": {"keyword": {"type": "string", "maxLength": 20}},
            "required": ["keyword"],
        },
    },
}
ONE_WORD = {
    "type": "json_schema",
    "json_schema": {
        "name": "answer",
        "schema": {
            "type": "object",
            "properties": {"answer": {"type": "string", "pattern": "^[A-Za-z]{1,12}$"}},
            "required": ["answer"],
        },
    },
}


@art.trajectory
def answer(question: str) -> str:
    messages = [
        {"role": "system", "content": "Answer questions by searching the user's email."},
        {"role": "user", "content": question},
    ]
    search = client.chat.completions.create(
        model=MODEL,
        messages=messages,
        tools=[SEARCH],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    messages.append(search.choices[0].message)
    for call in search.choices[0].message.tool_calls:
        email = search_inbox(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": email})

    messages.append({"role": "user", "content": question})
    final = client.chat.completions.create(
        model=MODEL,
        messages=messages,
        tools=[SEARCH],
        tool_choice="none",
        response_format=ONE_WORD,
    )
    return json.loads(final.choices[0].message.content)["answer"]
