"""Runs a command, and ends its whole process group when it exits or when stdin closes.

The trainer holds the other end of stdin, so not even SIGKILL to it can leave vLLM on the GPU.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_GRACE_SECONDS = 3


def main(scratch: str, *command: str) -> None:
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    threading.Thread(target=_end_with, args=(server,), daemon=True).start()
    if not sys.stdin.read():  # A trainer that is still alive says so, and keeps its files.
        shutil.rmtree(scratch, ignore_errors=True)
    server.terminate()  # It then releases its shared memory.
    with suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _end_with(server: "subprocess.Popen[bytes]") -> None:
    server.wait()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
