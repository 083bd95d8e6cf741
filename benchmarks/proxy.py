"""What `art-trace proxy` costs while it records: throughput and latency beside direct calls.

    python benchmarks/proxy.py [--rounds N] [--json]

The client, the proxy and the provider are three processes on this machine. Direct and proxied
rounds alternate, so that both meet the same load.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import time

import aiohttp
from capture import serve

import art_trace as art

CLIENTS = 32
CALLS_AT_ONCE = 3200
CALLS_IN_TURN = 500

_numbers = itertools.count()
_OPENING = [
    {"role": "system", "content": "Be brief. " * 700},
    {"role": "user", "content": "Task NUMBER. " + "Details. " * 110},
]
_BODY = json.dumps({"model": "m", "stream": False, "messages": _OPENING}).encode()


async def call(session, url):
    """Each request is about 8 KB, and opens a trajectory in a group of its own."""
    body = _BODY.replace(b"NUMBER", b"%d" % next(_numbers))
    start = time.perf_counter()
    async with session.post(f"{url}/chat/completions", data=body) as response:
        await response.read()
    return time.perf_counter() - start


async def measure(url):
    """Return requests a second from many clients, and the median milliseconds for one."""
    headers = {"Authorization": "Bearer key-0123456789", "Content-Type": "application/json"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:

        async def client(calls):
            return [await call(session, url) for _ in range(calls)]

        median = statistics.median(await client(CALLS_IN_TURN))
        start = time.perf_counter()
        await asyncio.gather(*(client(CALLS_AT_ONCE // CLIENTS) for _ in range(CLIENTS)))
        return CALLS_AT_ONCE / (time.perf_counter() - start), 1000 * median


def compare(direct_url, store, rounds):
    command = [sys.executable, "-m", "art_trace", "proxy", "--upstream", direct_url]
    command += ["--port", "0", "--store", store]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as proxy:
        try:
            url = re.search(r"http://[\d.:]+", proxy.stderr.readline())[0] + "/v1"
            return [
                (asyncio.run(measure(direct_url)), asyncio.run(measure(url))) for _ in range(rounds)
            ]
        finally:
            proxy.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    with tempfile.TemporaryDirectory() as store:
        pairs = compare(f"http://127.0.0.1:{ours.recv()}/v1", store, args.rounds)
        [stored] = art.Store(store).sql("SELECT count(*) AS n FROM calls WHERE status = 'ok'")
    assert stored["n"] == args.rounds * (CALLS_AT_ONCE + CALLS_IN_TURN), "calls were lost"

    figures = {
        "direct requests a second": [direct[0] for direct, _ in pairs],
        "proxied requests a second": [proxied[0] for _, proxied in pairs],
        "percent of direct": [100 * proxied[0] / direct[0] for direct, proxied in pairs],
        "added median latency, ms": [proxied[1] - direct[1] for direct, proxied in pairs],
    }
    if args.json:
        print(json.dumps(figures))
        return
    for name, values in figures.items():
        print(
            f"{name:28}{statistics.median(values):9.2f}  ({min(values):.2f} to {max(values):.2f})"
        )


if __name__ == "__main__":
    main()
