"""What capture costs: its share of an OpenAI SDK call over loopback, and its import.

    python -m benchmarks.capture [--json]

OpenPipe ART needs Python 3.12 and an older, slower SDK. Shares of different SDKs do not compare, so
art-trace is measured a second time in that environment.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import art_trace as art
from benchmarks.peers import ROOT
from benchmarks.provider import provider
from benchmarks.report import Row, main

ROUNDS = 7


@dataclass(frozen=True)
class Case:
    measure: str
    tool: str = "art-trace"
    in_peers_environment: bool = False
    turns: int = 10
    stream: bool = False
    at_most: float | None = None


CASES = [
    Case("Decorator on an SDK call, 10 calls a trajectory", at_most=10),
    Case("Decorator on an SDK call, 1 call a trajectory", turns=1),
    Case("Decorator on an SDK call of 50 streamed chunks", stream=True),
    Case("Decorator on a call of OpenPipe ART's SDK version", in_peers_environment=True),
    Case("OpenPipe ART on the same call, storing nothing", "openpipe-art", True),
]


def peers_python() -> str | None:
    """Build the peer's environment with a Python that it accepts, if there is one."""
    script = "from benchmarks.peers import environment; print(environment('openpipe-art'))"
    env = os.environ | {"PYENV_VERSION": "3.12"}  # Or pyenv's shim would refuse.
    for python in filter(None, (sys.executable, shutil.which("python3.12"))):
        probe = [python, "-c", "import sys; sys.exit(sys.version_info < (3, 12))"]
        if subprocess.run(probe, env=env, capture_output=True).returncode == 0:
            return subprocess.check_output([python, "-c", script], cwd=ROOT, env=env, text=True)[
                :-1
            ]
    print("OpenPipe ART is left out: it needs python3.12 on the PATH.", file=sys.stderr)
    return None


def start(python: str, tool: str, url: str, folder: Path) -> subprocess.Popen[str]:
    # None of the caller's keys, exporters or HTTP proxies reach it.
    env = {"HOME": str(folder), "PYTHONPATH": str(ROOT), "DO_NOT_TRACK": "1"}
    env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "WANDB_MODE": "disabled"}
    env |= {"WANDB_ERROR_REPORTING": "false", "WEAVE_DISABLED": "true"}
    command = [python, "-m", "benchmarks.sdk_calls", tool, url, str(folder / "store")]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=folder, env=env, stdin=pipe, stdout=pipe, text=True)


def time_cases() -> dict[Case, list[tuple[float, float]]]:
    """For each case and round, the seconds of a plain call and of a captured one."""
    pythons = {False: sys.executable, True: peers_python()}
    timings, calls = defaultdict(list), 0
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, url = Path(name), stack.enter_context(provider())
        workers = {
            case: stack.enter_context(start(python, case.tool, url, folder))
            for case in CASES
            if (python := pythons[case.in_peers_environment])
        }
        for worker in workers.values():
            worker.stdout.readline()
        for _ in range(1 + ROUNDS):
            for case, worker in workers.items():
                print(json.dumps([case.turns, case.stream]), file=worker.stdin, flush=True)
                plain, captured, count = json.loads(worker.stdout.readline())
                timings[case].append((plain, captured))
                calls += count if case.tool == "art-trace" else 0
        query = "SELECT count(*) AS n FROM calls WHERE status = 'ok'"
        if art.Store(folder / "store").sql(query) != [{"n": calls}]:
            raise SystemExit("The decorator did not store every call.")
    return {case: rounds[1:] for case, rounds in timings.items()}  # The first warms up.


def time_import(module: str) -> float:
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))


def measure() -> Iterator[Row]:
    for case, rounds in time_cases().items():
        shares = [100 * (captured / plain - 1) for plain, captured in rounds]
        added = median(captured - plain for plain, captured in rounds)
        detail = f"adds {added * 1e3:.2f} ms to {median(plain for plain, _ in rounds) * 1e3:.2f}"
        yield Row(case.measure, "%", shares, detail, at_most=case.at_most)
    imports = [(time_import("art_trace"), time_import("openai")) for _ in range(ROUNDS)]
    ours, theirs = (median(seconds) * 1e3 for seconds in zip(*imports, strict=True))
    shares = [100 * ours / theirs for ours, theirs in imports]
    yield Row("Import time, share of openai's", "%", shares, f"{ours:.0f} against {theirs:.0f} ms")


if __name__ == "__main__":
    main(measure, __doc__)
