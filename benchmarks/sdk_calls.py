"""Times OpenAI SDK calls with and without one tool's capture, in whichever environment runs it.

    python -m benchmarks.sdk_calls TOOL URL STORE

Each line of stdin is a case, `[turns, stream]`, and is answered with a line from `time_calls`.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from statistics import median

import openai

SECONDS = 0.8

Agent = Callable[[int, int, bool], None]

_tasks = itertools.count()


def agent_for(url: str) -> Agent:
    client = openai.OpenAI(base_url=url, api_key="sk-benchmark-0123456789")
    history = [{"role": "system", "content": "Be brief. " * 100}]
    history += [{"role": ("user", "assistant")[n % 2], "content": f"{n} " * 430} for n in range(8)]

    def converse(task: int, turns: int, stream: bool) -> None:
        """Each request is about 8 KB, and ends with a message that the store has not seen."""
        for turn in range(turns):
            messages = [*history, {"role": "user", "content": f"Task {task}, turn {turn}."}]
            reply = client.chat.completions.create(model="m", messages=messages, stream=stream)
            if stream:
                list(reply)

    return converse


def under_art_trace(agent: Agent, store: str) -> Agent:
    import art_trace

    art_trace.configure(store=store)
    return art_trace.trajectory(agent)


def under_openpipe_art(agent: Agent, store: str) -> Agent:
    import art

    def captured(task: int, turns: int, stream: bool) -> None:
        with art.Trajectory() as trajectory:
            agent(task, turns, stream)
        assert len(trajectory.exchanges.chat_completions) == turns, "it missed calls"

    return captured


def time_calls(plain: Agent, captured: Agent, turns: int, stream: bool) -> tuple[float, float, int]:
    """Return the median seconds a call for each, which alternate, and the calls captured."""
    timings: dict[Agent, list[float]] = {plain: [], captured: []}
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        task = next(_tasks)
        for agent in list(timings)[:: 1 if task % 2 else -1]:
            start = time.perf_counter()
            agent(task, turns, stream)
            timings[agent].append((time.perf_counter() - start) / turns)
    return median(timings[plain]), median(timings[captured]), turns * len(timings[captured])


if __name__ == "__main__":
    tool, url, store = sys.argv[1:]
    plain = agent_for(url)
    captured = {"art-trace": under_art_trace, "openpipe-art": under_openpipe_art}[tool](
        plain, store
    )
    print("ready", flush=True)
    for case in sys.stdin:
        print(json.dumps(time_calls(plain, captured, *json.loads(case))), flush=True)
