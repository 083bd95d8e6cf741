"""The trainer's handle on one worker process."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field

from art_trace import ArtError
from art_trace.trainer_api import describe_exit
from art_train.rollout import messages
from art_train.rollout.messages import Finished, Ready, Refused, Run, Score, Scored, Setup

PLACEHOLDER_KEYS = {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
"""SDKs refuse to start without a key, though the policy needs none."""

_IMPORT_SECONDS = 300
_FROZEN_SECONDS = 2.0
_MAX_MESSAGE_BYTES = 2**26


@dataclass
class Job:
    finished: Finished | None = None
    scored: Scored | None = None
    had_company: bool = False
    """Whether another rollout ran in the same process, and might be to blame for its fate."""
    over: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once it is scored, or its worker has died."""


class WorkerProcess:
    def __init__(self, python: str, setup: Setup) -> None:
        self.load = 0
        self.retired = False
        """It has died, or hosts a hung rollout: it takes no new ones."""
        self.exit_description = ""
        self._python = python
        self._setup = setup
        self._jobs: dict[str, Job] = {}
        self._last_heard = time.monotonic()
        self._greeting: Ready | Refused | None = None
        self._greeted = asyncio.Event()
        self._doomed = asyncio.Event()
        self._life = asyncio.create_task(self._live())

    async def ready(self) -> Ready:
        """Wait until the agent is imported."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._greeted.wait(), _IMPORT_SECONDS)
        if isinstance(self._greeting, Ready):
            return self._greeting
        if self._greeting is not None:
            raise ArtError(self._greeting.reason)
        imported = self._setup.agent or self._setup.reward
        if not self._greeted.is_set():
            raise ArtError(
                f"Importing {imported} took over {_IMPORT_SECONDS} seconds. Put any code "
                "that runs the agent under `if __name__ == '__main__':`."
            )
        raise ArtError(
            f"The worker {self.exit_description} before it had imported {imported}. "
            f"Check that {self._python} has art-trace installed and can import the agent."
        )

    @property
    def frozen(self) -> bool:
        """Whether something holds the interpreter or the event loop that its rollouts share."""
        return self._setup.threads > 1 and time.monotonic() - self._last_heard > _FROZEN_SECONDS

    def start(self, run: Run | Score) -> Job:
        job = Job(had_company=bool(self._jobs))
        for other in self._jobs.values():
            other.had_company = True
        self._jobs[run.id] = job
        if self.exit_description:
            job.had_company = True  # It died of something that came before.
            job.over.set()
        else:
            self._writer.write(messages.encode(run))
        return job

    def kill(self) -> None:
        self.retired = True
        self._doomed.set()

    @property
    def gone(self) -> bool:
        return self._life.done()

    async def wait(self) -> None:
        await asyncio.shield(self._life)

    async def _live(self) -> None:
        ours, theirs = socket.socketpair()
        reader, self._writer = await asyncio.open_connection(sock=ours, limit=_MAX_MESSAGE_BYTES)
        try:
            with theirs:
                process = await self._spawn(theirs.fileno())
        except OSError as error:
            self._greeting = Refused(
                reason=f"Cannot run {self._python}: {error.strerror}. Check --agent-python."
            )
        else:
            await self._watch(process, reader)
        self.retired = True
        self._writer.close()
        self._greeted.set()
        for job in self._jobs.values():
            job.over.set()

    async def _spawn(self, descriptor: int) -> asyncio.subprocess.Process:
        forced = {messages.WORKER_VARIABLE: "1", "PYTHONUNBUFFERED": "1"}
        return await asyncio.create_subprocess_exec(
            # -P: a file in the user's folder must not shadow what the worker itself imports.
            *(self._python, "-P", "-m", "art_train.rollout.worker"),
            *(str(descriptor), str(messages.PROTOCOL)),
            env=PLACEHOLDER_KEYS | dict(os.environ) | forced,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=2,  # The trainer's own stdout may be one JSON document.
            pass_fds=[descriptor],
            start_new_session=True,  # One signal then reaches the agent's children too.
        )

    async def _watch(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader
    ) -> None:
        self._writer.write(messages.encode(self._setup))
        listening = asyncio.create_task(self._listen(reader))
        endings = [asyncio.create_task(process.wait()), asyncio.create_task(self._doomed.wait())]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        code = await process.wait()
        self.exit_description = describe_exit(code)
        await asyncio.wait([listening], timeout=1)
        for task in (listening, *endings):
            task.cancel()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError, ValueError):  # Its death may cut a line short.
            async for line in reader:
                self._last_heard = time.monotonic()
                message = messages.decode(line)
                if isinstance(message, Ready | Refused):
                    self._greeting = message
                    self._greeted.set()
                elif isinstance(message, Finished):
                    self._jobs[message.id].finished = message
                elif isinstance(message, Scored):
                    job = self._jobs.pop(message.id)
                    job.scored = message
                    job.over.set()
