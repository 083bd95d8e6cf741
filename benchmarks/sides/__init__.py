"""Each side of a comparison runs in its own process and environment, and measures on request."""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Side = Callable[..., Any]
"""Calls a method in the other process: `side("update", workload="short")`."""


@contextmanager
def started(name: str, model: str, python: str | Path = sys.executable) -> Iterator[Side]:
    command = [python, "-m", f"{__name__}.{name}", model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, cwd=Path(__file__).parents[2], **pipes) as process:

        def call(method: str, **arguments: Any) -> Any:
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                sys.exit(f"error: the {name} side of the benchmark failed; its output is above.")
            return json.loads(answer)

        call("update", workload="warm-up")
        yield call


def serve(side: Callable[[str], object]) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print.
    target = side(sys.argv[1])
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(target, method)(**arguments)), file=answers, flush=True)


def timed(work: Callable[[], object]) -> float:
    import torch

    settle = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    settle()
    begun = time.perf_counter()
    work()
    settle()
    return time.perf_counter() - begun


def peak_gigabytes() -> float:
    """Since the process began: on the GPU if there is one, else resident."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
