import json
from pathlib import Path

from tests.art_trace.store.support import assistant, user

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def asks_weather(arguments='{"city": "Zürich"}', **fields):
    function = {"name": "weather", "arguments": arguments}
    tool_calls = [{"id": "c1", "type": "function", "function": function}]
    return assistant(None, **fields, tool_calls=tool_calls)


RESULT = {"role": "tool", "content": "sunny", "tool_call_id": "c1"}
FORECAST = [user("Weather in Zürich?"), asks_weather(), RESULT, assistant("Sunny.")]


def as_jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read_jsonl(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def nonzero(counts):
    return {kind: number for kind, number in counts.items() if number}
