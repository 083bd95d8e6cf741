"""One run of `--command`, in a process group that does not outlive it."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass

MAX_OUTPUT_BYTES = 4 << 20

_STDERR_BYTES = 1500
_READ_BYTES = 1 << 20  # As much as a pipe can hold.
# It leads the group, and kills it when its stdin closes, so even if the trainer gets SIGKILL.
_WATCHDOG = ("/bin/sh", "-c", "trap '' TERM INT HUP; read line; kill -s KILL 0")


@dataclass(frozen=True)
class Exit:
    code: int
    """Negative for a signal."""
    stdout: str
    stderr_ending: str


async def run_command(command: str, stdin: bytes, environment: Mapping[str, str]) -> Exit:
    """Whether it ends or this is cancelled, every process that it started is killed."""
    with ExitStack() as stack:
        stdout = _Tail(stack, MAX_OUTPUT_BYTES, echo=False)
        stderr = _Tail(stack, _STDERR_BYTES, echo=True)
        # A file never blocks us, whether or not the command reads it.
        given = stack.enter_context(tempfile.TemporaryFile())
        given.write(stdin)
        given.seek(0)
        watchdog = stack.enter_context(
            subprocess.Popen(
                _WATCHDOG,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
        )
        process = await asyncio.create_subprocess_shell(
            command,
            stdin=given,
            stdout=stdout.inlet,
            stderr=stderr.inlet,
            env=environment,
            process_group=watchdog.pid,
        )
        try:
            code = await process.wait()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(watchdog.pid, signal.SIGKILL)
            with suppress(ProcessLookupError):
                if process.returncode is None:  # It may have left the group.
                    os.kill(process.pid, signal.SIGKILL)
            await process.wait()
        return Exit(code, stdout.text(), stderr.text())


class _Tail:
    """A pipe that keeps the last bytes written to it.

    asyncio's own pipes would wait for every process that has inherited them.
    """

    def __init__(self, stack: ExitStack, limit: int, *, echo: bool) -> None:
        self._outlet, self.inlet = os.pipe()
        stack.callback(os.close, self._outlet)
        stack.callback(os.close, self.inlet)
        self._limit = limit
        self._echo = echo
        self._kept = bytearray()
        os.set_blocking(self._outlet, False)
        loop = asyncio.get_running_loop()
        loop.add_reader(self._outlet, self._read)
        stack.callback(loop.remove_reader, self._outlet)

    def text(self) -> str:
        self._read()
        return self._kept.decode(errors="replace")

    def _read(self) -> None:
        with suppress(OSError):
            chunk = os.read(self._outlet, _READ_BYTES)
            self._kept += chunk
            del self._kept[: -self._limit]
            if self._echo:
                os.write(2, chunk)
