"""An agent that a tiny model can learn: it calls a tool, then names a face of a die."""

import openai

import art_trace as art

client = openai.OpenAI(base_url="http://127.0.0.1:9/v1", api_key="unused", max_retries=0)

HAND = {"type": "object", "properties": {"hand": {"enum": ["left", "right"]}}, "required": ["hand"]}
SHAKE = {"type": "function", "function": {"name": "shake", "parameters": HAND}}
FACE = {"type": "json_schema", "json_schema": {"name": "face", "schema": {"enum": [1, 2, 3, 4, 5]}}}


@art.trajectory
def roll(question):
    messages = [{"role": "system", "content": "Play."}, {"role": "user", "content": question}]
    options = {"model": "m", "tools": [SHAKE], "max_tokens": 100}
    shaken = client.chat.completions.create(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **options
    )
    messages.append(reply := shaken.choices[0].message)
    messages += [
        {"role": "tool", "tool_call_id": c.id, "content": "Ready."} for c in reply.tool_calls
    ]
    rolled = client.chat.completions.create(
        messages=messages, tool_choice="none", response_format=FACE, **options
    )
    return rolled.choices[0].message.content


def score(trajectory):
    return int(trajectory.output) / 5
