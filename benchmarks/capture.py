"""What capture costs: its import, and its share of an OpenAI SDK call over loopback.

    python benchmarks/capture.py [--rounds N]

Calls with and without capture alternate, so that both meet the same load on the machine.
"""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time

import openai
from aiohttp import web

import art_trace as art

TURNS = 10
WORDS = [f"word{number} " for number in range(50)]


def serve(connection):
    """A provider that does as little as it can, so that it hides none of our cost."""
    message = {"role": "assistant", "content": "".join(WORDS)}
    whole = json.dumps({"id": "c", "choices": [{"message": message, "finish_reason": "stop"}]})
    choices = [{"index": 0, "delta": {"content": word}} for word in WORDS]
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    events = [json.dumps({"id": "c", "choices": [choice]}) for choice in choices]
    stream = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])

    async def complete(request):
        if (await request.json())["stream"]:
            return web.Response(text=stream, content_type="text/event-stream")
        return web.Response(text=whole, content_type="application/json")

    async def run():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", complete)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        connection.send(runner.addresses[0][1])
        await asyncio.Event().wait()

    asyncio.run(run())


def converse(client, task, turns, stream):
    """Each request is about 8 KB, and ends with a message that the store has not seen."""
    history = [{"role": "system", "content": "Be brief. " * 100}]
    history += [{"role": ("user", "assistant")[n % 2], "content": f"{n} " * 430} for n in range(8)]
    for turn in range(turns):
        messages = [*history, {"role": "user", "content": f"Task {task}, turn {turn}."}]
        reply = client.chat.completions.create(model="m", messages=messages, stream=stream)
        if stream:
            list(reply)


def time_calls(client, rounds, turns, stream):
    """Return the median seconds a call, without capture and with it."""
    timings = {converse: [], art.trajectory(converse): []}
    for task in range(rounds):
        for agent in list(timings)[:: 1 if task % 2 else -1]:
            start = time.perf_counter()
            agent(client, task, turns, stream)
            timings[agent].append((time.perf_counter() - start) / turns)
    return [statistics.median(seconds) for seconds in timings.values()]


def time_import(module):
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds

    ours, theirs = time_import("art_trace"), time_import("openai")
    print(
        f"import: art_trace {ours * 1e3:.0f} ms, openai {theirs * 1e3:.0f} ms ({ours / theirs:.0%})"
    )

    ours_end, servers_end = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(servers_end,), daemon=True).start()
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{ours_end.recv()}/v1", api_key="sk-benchmark"
    )
    with tempfile.TemporaryDirectory() as store:
        art.configure(store=store)
        cases = [(TURNS, False), (TURNS, True), (1, False)]
        for turns, stream in cases:
            plain, captured = time_calls(client, rounds, turns, stream)
            print(
                f"{'streamed' if stream else 'whole':8} {turns:2} calls a trajectory: "
                f"{plain * 1e3:.2f} ms plain, {captured * 1e3:.2f} ms captured "
                f"({captured / plain - 1:+.1%})"
            )
        [row] = art.Store(store).sql("SELECT count(*) AS n FROM calls WHERE status = 'ok'")
        print(f"stored {row['n']} of {rounds * sum(turns for turns, _ in cases)} calls")


if __name__ == "__main__":
    main()
