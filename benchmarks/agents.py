"""An agent on the stock SDK, whose calls have the lengths of a workload."""

from __future__ import annotations

import os
import random
import time
from typing import Any

import openai

from benchmarks.workloads import REPLY, RESULT, TASK, Workload

_WORDS = "river stone green night house table music paper light window garden horse".split()  # noqa: SIM905
"""One token each."""
_STORY = "Write a long story with these words:"

client = openai.OpenAI(api_key=os.environ.get("OPENAI_API_KEY", "unused"))


def two_turns(system: str, task: str, result_words: int, tool_seconds: float = 0.0) -> str:
    def reply() -> str:
        answer = client.chat.completions.create(model="m", messages=messages, max_tokens=REPLY)
        return answer.choices[0].message.content

    messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    first = reply()
    time.sleep(tool_seconds * random.uniform(1, 10) / 5.5)  # Tenfold, around that mean.
    result = _text(random.Random(), result_words)
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": result}]
    return reply()


def arbitrary_reward(trajectory: Any) -> float:
    """No group has equal rewards, so every rollout trains."""
    return random.random()


def scenarios(template: Any, workload: Workload, count: int = 16) -> list[dict[str, Any]]:
    """The lengths count the chat template's own tokens too."""

    def length(*roles: str) -> int:
        messages = [{"role": role, "content": _STORY} for role in roles]
        return len(template.encode(template.render(messages, [], {})))

    generator, story = random.Random(0), len(template.encode(_STORY))
    opening = length("system", "user")
    turn = length("system", "user", "assistant", "user") - opening - story
    system = _text(generator, workload.system - opening)
    return [
        {"system": system, "task": _text(generator, TASK), "result_words": RESULT - turn}
        for _ in range(count)
    ]


def _text(generator: random.Random, words: int) -> str:
    return " ".join([_STORY, *generator.choices(_WORDS, k=words)])
